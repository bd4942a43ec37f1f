# FORWARD
from pipelines.data.splitting.schemes import Stream as Stream  # FORWARD
from pipelines.data.splitting.schemes import Draws as Draws  # FORWARD
