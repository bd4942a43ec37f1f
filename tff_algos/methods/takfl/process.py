# FORWARD
from tff_algos.methods.takfl import build_takfl as build_takfl  # FORWARD
