# FORWARD
from pipelines.data.job.features import infer_schema as infer_schema  # FORWARD  # noqa
from pipelines.data.job.features import feature_notes as feature_notes  # FORWARD  # noqa
from pipelines.data.job.features import kept_features as kept_features  # FORWARD  # noqa
