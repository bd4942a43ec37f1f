# FORWARD
from pipelines.data.job.draft import replace_dataset as replace_dataset  # FORWARD  # noqa
