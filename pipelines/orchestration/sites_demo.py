# FORWARD
from pipelines.orchestration.demo import free_port as free_port  # FORWARD
from pipelines.orchestration.demo import running as running  # FORWARD
