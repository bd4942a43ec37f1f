# FORWARD
from pipelines.reports.text.commands import show_generated as show_generated  # FORWARD
from pipelines.reports.text.commands import kind_of_feature as kind_of_feature  # FORWARD
