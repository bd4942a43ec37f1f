# FORWARD
from pipelines.sites.session import Session as Session  # FORWARD  # noqa
