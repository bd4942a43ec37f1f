# FORWARD
from tff_algos.methods.takfl import TakflOptions as TakflOptions  # FORWARD
