"""What each command takes and prints. It runs the function of its name in `pipelines`."""

from pipelines.cli.commands import data, serving, sites, training

COMMANDS = {**data.COMMANDS, **training.COMMANDS, **serving.COMMANDS, **sites.COMMANDS}
