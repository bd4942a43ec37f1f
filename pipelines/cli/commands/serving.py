"""The commands that take a run to production."""

from pipelines.cli.commands.command import RUN, Command, out

COMMANDS = {
    "export": Command(
        "Write a run as a SavedModel.",
        {
            "run": RUN,
            "--out": out("The folder to write the next version in."),
            "--prototype": {"metavar": "NAME", "help": "By default the largest."},
            "--client": {"metavar": "ID", "help": "Whose model, where each client has its own."},
        },
        writes=True,
    ),
}
