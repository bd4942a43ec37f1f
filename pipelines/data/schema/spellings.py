# FORWARD
from pipelines.data.labels import sorted_names as sorted_names  # FORWARD
from pipelines.data.labels import split_cells as split_cells  # FORWARD
from pipelines.data.labels import unify as unify  # FORWARD
