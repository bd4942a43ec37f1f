# FORWARD
from tff_algos.runtime.engine.interpreter import Graph as Graph  # FORWARD
from tff_algos.runtime.engine.interpreter import load as load  # FORWARD
