# FORWARD
from pipelines.options.option_files import as_options as as_options  # FORWARD
from pipelines.options.option_files import read_config as read_config  # FORWARD
from pipelines.options.option_files import read_toml as read_toml  # FORWARD
