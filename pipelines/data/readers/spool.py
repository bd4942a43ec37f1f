# FORWARD
from pipelines.data.job.spool import plain_cells as plain_cells  # FORWARD  # noqa
from pipelines.data.job.spool import write_spool as write_spool  # FORWARD  # noqa
from pipelines.data.job.spool import open_spool as open_spool  # FORWARD  # noqa
