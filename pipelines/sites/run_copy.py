# FORWARD
from pipelines.sites.paths import RUNS as RUNS  # FORWARD
from pipelines.sites.paths import run_at as run_at  # FORWARD
