# FORWARD
from pipelines.training.setup import server_data_of as server_data_of  # FORWARD
from pipelines.training.setup import serving as serving  # FORWARD
