# FORWARD
from pipelines.sites.kit import open_dataset as open_dataset  # FORWARD  # noqa
