# FORWARD
from pipelines.reports.text.run import describe_adaptation as sentences  # FORWARD
