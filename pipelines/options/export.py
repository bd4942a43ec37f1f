# FORWARD
from pipelines.options.commands import ExportOptions as ExportOptions  # FORWARD
