# FORWARD
from pipelines.data.job.draft import REJECTS_FILE as REJECTS_FILE  # FORWARD  # noqa
from pipelines.data.job.blocks import require_tolerable as require_tolerable  # FORWARD  # noqa
from pipelines.data.job.blocks import write_rejects as write_rejects  # FORWARD  # noqa
from pipelines.data.readers.source import Reject as Reject  # FORWARD  # noqa
