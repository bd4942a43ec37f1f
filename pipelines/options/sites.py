# FORWARD
from pipelines.options.commands import FILE_OPTIONS as FILE_OPTIONS  # FORWARD
from pipelines.options.commands import ProvisionOptions as ProvisionOptions  # FORWARD
from pipelines.options.commands import SitePolicy as SitePolicy  # FORWARD
