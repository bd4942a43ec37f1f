# FORWARD
from tff_algos.methods.pfedmoe import build_pfedmoe as build_pfedmoe  # FORWARD
