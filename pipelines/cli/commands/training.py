"""The commands that train and judge models."""

from pipelines.cli.commands.command import JSON, RUN, Command, out
from pipelines.options.commands import CompareOptions, JoinOptions, MergeOptions
from pipelines.options.training import EvaluateOptions, TrainOptions
from tff_algos.options.local import LocalOptions

_DATA = {"help": "A folder that partition wrote, or a coordinator's kit."}
SETTINGS = {
    "--config": {"metavar": "FILE", "help": "Options in TOML. Flags override them."},
    "--set": {"action": "append", "metavar": "NAME=VALUE", "help": "Sets any option by name."},
}
_TRIALS = {
    "data": _DATA,
    "--out": out("The folder to write, or to continue."),
    "--over": {
        "action": "append",
        "metavar": "NAME=A,B",
        "help": "Values of an option, to choose from on validation data. Repeat it for a grid.",
    },
    "--json": JSON,
    **SETTINGS,
}
COMMANDS = {
    "train": Command(
        "Train a method, then evaluate it. --method NAME --help adds that method's options.",
        {
            "data": _DATA,
            "--out": out("The run folder to write."),
            "--resume": {"action": "store_true", "help": "Continue the run, or start it."},
            **SETTINGS,
        },
        (TrainOptions, LocalOptions),
        show="text.run:show_summary",
        writes=True,
    ),
    "models": Command(
        "List the models that have a name, with their sizes.",
        {
            "data": {"nargs": "?", "help": "A dataset. Lists only the models that fit it."},
            "--json": JSON,
        },
        show="text.models:show_models",
    ),
    "evaluate": Command(
        "Score a run's model under each protocol.",
        {"run": RUN},
        (EvaluateOptions,),
        show="text.run:show_summary",
    ),
    "sweep": Command(
        "Try one method's settings on validation data, and list each one's score and traffic.",
        _TRIALS,
        (TrainOptions, LocalOptions),
        show="text.comparison:show_sweep",
        writes=True,
    ),
    "compare": Command(
        "Compare methods on equal terms, and say which to ship.",
        _TRIALS,
        (CompareOptions, TrainOptions, LocalOptions),
        show="text.comparison:show_comparison",
        writes=True,
    ),
    "report": Command(
        "Draw a run or a comparison as one web page, report.html in its folder.",
        {"folder": {"help": "A folder that train or compare wrote."}},
        writes=True,
    ),
    "doctor": Command(
        "Say what is installed, and why a GPU is not in use.",
        {"--json": JSON},
        show="doctor:show_doctor",
    ),
    "join": Command(
        "Give a new client a personal model from a finished run, as an export.",
        {
            "run": RUN,
            "input": {"help": "The client's labelled rows, in any form that partition reads."},
            "--out": out("The folder to write the next version in."),
        },
        (JoinOptions,),
        writes=True,
    ),
    "merge": Command(
        "Merge Keras models that were fine-tuned from one base.",
        {
            "tuned": {"nargs": "+", "help": "Models fine-tuned from the base."},
            "--base": {"required": True, "metavar": "FILE", "help": "A .keras model."},
            "--out": out("The .keras file to write."),
        },
        (MergeOptions,),
        writes=True,
    ),
}
