# FORWARD
from pipelines.reports.documents import print_document as print_document  # FORWARD
from pipelines.reports.documents import printable as printable  # FORWARD
from pipelines.reports.documents import say as say  # FORWARD
from pipelines.reports.documents import some as some  # FORWARD
from pipelines.reports.documents import table as table  # FORWARD
