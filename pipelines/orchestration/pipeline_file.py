# FORWARD
from pipelines.orchestration.pipeline import STAGES as STAGES  # FORWARD
from pipelines.orchestration.pipeline import PipelineFile as PipelineFile  # FORWARD
