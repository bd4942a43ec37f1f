# FORWARD
from pipelines.runs.versioned_rows import ROWS_FOLDER as EXPERTS  # FORWARD  # noqa
from pipelines.runs.versioned_rows import RowFiles as ExpertFiles  # FORWARD  # noqa
from pipelines.runs.versioned_rows import VersionedRows as VersionedRows  # FORWARD  # noqa
