# FORWARD
from pipelines.reports.text.commands import show_models as show_models  # FORWARD
