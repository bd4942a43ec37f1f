# FORWARD
from pipelines.data.inputs import plain_cells as plain_cells  # FORWARD
from pipelines.data.inputs import write_spool as write_spool  # FORWARD
from pipelines.data.inputs import open_spool as open_spool  # FORWARD
