# FORWARD
from pipelines.sites.agreement import agree  # FORWARD  # noqa
