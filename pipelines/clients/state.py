# FORWARD
from pipelines.runs.checkpoint import State as State  # FORWARD
from pipelines.runs.checkpoint import load_state as load_state  # FORWARD
