# FORWARD
from tff_algos.methods.takfl import Takfl as Takfl  # FORWARD
