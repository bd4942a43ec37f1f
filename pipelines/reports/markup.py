# FORWARD
from pipelines.reports.document.markup import markdown_table as markdown_table  # FORWARD  # noqa
