# FORWARD
from pipelines.data.labels import StratifiedTargets as Targets  # FORWARD
