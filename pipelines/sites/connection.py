# FORWARD
from pipelines.sites.paths import SITE_DATA as SITE_DATA  # FORWARD
from pipelines.sites.paths import open_dataset as open_dataset  # FORWARD
