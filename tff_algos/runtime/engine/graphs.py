# FORWARD
from tff_algos.runtime.engine.interpreter import Graph as Graph  # FORWARD
