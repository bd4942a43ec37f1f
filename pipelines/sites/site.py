# FORWARD
from pipelines.sites.agent import site as site  # FORWARD
