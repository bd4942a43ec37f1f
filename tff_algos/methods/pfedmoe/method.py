# FORWARD
from tff_algos.methods.pfedmoe import Pfedmoe as Pfedmoe  # FORWARD
