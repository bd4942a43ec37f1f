# FORWARD
from pipelines.reports.document.terminal import percent as percent  # FORWARD  # noqa
from pipelines.reports.document.terminal import printable as printable  # FORWARD  # noqa
from pipelines.reports.document.terminal import say as say  # FORWARD  # noqa
from pipelines.reports.document.terminal import some as some  # FORWARD  # noqa
from pipelines.reports.document.terminal import table as table  # FORWARD  # noqa
