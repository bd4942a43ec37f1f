# FORWARD
from pipelines.reports.text.commands import show_verdict as show_verdict  # FORWARD
from pipelines.reports.text.commands import show_rollback as show_rollback  # FORWARD
from pipelines.reports.text.commands import show_lineage as show_lineage  # FORWARD
from pipelines.reports.text.commands import show_pipeline as show_pipeline  # FORWARD
