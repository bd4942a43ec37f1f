# FORWARD
from tff_algos.methods.pfedmoe import PfedmoeOptions as PfedmoeOptions  # FORWARD
