# FORWARD
from tfx_artifacts.export.saved_model import warmup_requests as read  # FORWARD
