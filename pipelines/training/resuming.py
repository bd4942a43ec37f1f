# FORWARD
from pipelines.training.stage import options_of as options_of  # FORWARD
