# FORWARD
from tfx_artifacts.server.listening import serve as serve  # FORWARD
