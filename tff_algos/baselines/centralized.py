# FORWARD
from tff_algos.baselines.references import Centralized as Centralized  # FORWARD
