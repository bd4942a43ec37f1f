# FORWARD
from pipelines.deployment.release import Store as Store  # FORWARD
from pipelines.deployment.release import lineage as lineage  # FORWARD
from pipelines.deployment.release import store_for as store_for  # FORWARD
from pipelines.deployment.release import record_export as record_export  # FORWARD
from pipelines.deployment.release import record_blessing as record_blessing  # FORWARD
from pipelines.deployment.release import record_push as record_push  # FORWARD
