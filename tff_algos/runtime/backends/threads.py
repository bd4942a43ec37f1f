# FORWARD
from tff_algos.runtime.backend import Threads as Threads  # FORWARD
