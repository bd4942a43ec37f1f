# FORWARD
from tff_algos.runtime.registry import title_of as title_of  # FORWARD
