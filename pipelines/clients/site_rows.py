# FORWARD
from pipelines.sites.site_rows import MIN_ROWS  # FORWARD  # noqa
from pipelines.sites.site_rows import Misfit  # FORWARD  # noqa
from pipelines.sites.site_rows import Schema  # FORWARD  # noqa
from pipelines.sites.site_rows import SiteFile  # FORWARD  # noqa
from pipelines.sites.site_rows import SiteRows  # FORWARD  # noqa
