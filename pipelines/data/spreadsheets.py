# FORWARD
from pipelines.data.storage import escape as escape  # FORWARD
from pipelines.data.storage import write_csv as write_csv  # FORWARD
