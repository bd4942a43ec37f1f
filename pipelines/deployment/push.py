# FORWARD
from pipelines.deployment.release import push as push  # FORWARD
from pipelines.deployment.release import rollback as rollback  # FORWARD
