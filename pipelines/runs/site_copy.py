# FORWARD
from pipelines.sites.run_copy import RUNS as RUNS  # FORWARD  # noqa
from pipelines.sites.run_copy import run_at as run_at  # FORWARD  # noqa
