# FORWARD
from pipelines.data.job.scan import origins_of as origins_of  # FORWARD  # noqa
from pipelines.data.job.scan import survey as survey  # FORWARD  # noqa
from pipelines.data.job.scan import require_no_held_out_rows as require_no_held_out_rows  # FORWARD  # noqa
