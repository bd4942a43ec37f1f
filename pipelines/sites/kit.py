# FORWARD
from pipelines.sites.connection import open_dataset as open_dataset  # FORWARD
from pipelines.sites.kits import refuse_all_kits as refuse_all_kits  # FORWARD
