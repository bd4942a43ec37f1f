# FORWARD
from pipelines.sites.flare import coordinator as coordinator  # FORWARD
from pipelines.sites.flare import may_pass as may_pass  # FORWARD
