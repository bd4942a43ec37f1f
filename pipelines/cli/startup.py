# FORWARD
from pipelines.cli.main import prepare_process as prepare_process  # FORWARD
