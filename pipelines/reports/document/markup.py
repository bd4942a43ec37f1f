# FORWARD
from pipelines.reports.documents import markdown_table as markdown_table  # FORWARD
from pipelines.reports.documents import to_html as to_html  # FORWARD
from pipelines.reports.documents import to_latex as to_latex  # FORWARD
from pipelines.reports.documents import to_markdown as to_markdown  # FORWARD
