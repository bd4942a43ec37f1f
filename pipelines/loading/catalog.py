# FORWARD
from pipelines.loading.models import models as models  # FORWARD
