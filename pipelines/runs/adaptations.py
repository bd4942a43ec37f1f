# FORWARD
from pipelines.runs.run import Fitted as Fitted  # FORWARD
from pipelines.runs.run import load_adaptation as load_adaptation  # FORWARD
from pipelines.runs.run import save_adaptation as save_adaptation  # FORWARD
