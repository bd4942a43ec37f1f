# FORWARD
from pipelines.sites.kit import refuse_all_kits as refuse_all_kits  # FORWARD  # noqa
