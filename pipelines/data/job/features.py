# FORWARD
from pipelines.data.job.scan import Schema as Schema  # FORWARD
from pipelines.data.job.scan import infer_schema as infer_schema  # FORWARD
from pipelines.data.job.scan import kept_features as kept_features  # FORWARD
from pipelines.data.job.scan import feature_notes as feature_notes  # FORWARD
