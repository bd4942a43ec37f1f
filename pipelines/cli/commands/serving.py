"""The commands that take a run to production."""

from keras_models.generation.options import GenerateOptions
from pipelines.cli.commands.command import JSON, RUN, Command, out
from tfx_artifacts.release.blessing import Thresholds
from tfx_artifacts.server.options import ServeOptions

_MODEL = {"help": "A folder that export wrote, or one version in it."}
_EITHER = {"help": "A folder that export or push wrote, or one version in it."}
_METADATA = {
    "metavar": "FILE",
    "help": "The lineage store: SQLite, or a ConnectionConfig in a .pbtxt. "
    "Default: lineage.sqlite in the folder of exports.",
}
COMMANDS = {
    "export": Command(
        "Write a run as a SavedModel.",
        {
            "run": RUN,
            "--out": out("The folder to write the next version in, or a FILE.keras."),
            "--prototype": {"metavar": "NAME", "help": "Which prototype. By default the largest."},
            "--client": {"metavar": "ID", "help": "Whose model, where each client has its own."},
            "--best": {"action": "store_true", "help": "Export the round that validated best."},
            "--calibrate": {
                "action": "store_true",
                "help": "Add the temperature that fits validation data best.",
            },
            "--threshold": {
                "metavar": "RULE",
                "help": "For two classes: the probability from which the answer is the second, or "
                "how to choose it on validation data, such as balanced_accuracy or recall=0.9.",
            },
            "--slim": {
                "metavar": "ROWS",
                "help": "One device's unlabelled rows. Keeps only its experts and label mix, "
                "and adds TFLite.",
            },
            "--budget": {"type": int, "metavar": "BYTES", "help": "That device's budget."},
            "--metadata": _METADATA,
        },
        writes=True,
    ),
    "generate": Command(
        "Continue a text with a next-token export.",
        {
            "model": _EITHER,
            "--prompt": {"default": "", "metavar": "TEXT", "help": "The text to continue."},
            "--context": {
                "metavar": "FILE",
                "help": "A sample of a client's text, which chooses the experts of a routed "
                "export. By default the prompt does.",
            },
            "--json": JSON,
        },
        (GenerateOptions,),
        show="text.export:show_generated",
    ),
    "bless": Command(
        "Judge an export on validation clients. The exit status is 1 if it is not blessed.",
        {
            "model": _MODEL,
            "data": {
                "help": "A folder that partition wrote, a coordinator's kit or a site's state."
            },
            "--against": {"metavar": "SERVING", "help": "It must be no worse than the model here."},
            "--metric": {
                "metavar": "NAME",
                "help": "The metric to judge by. By default the run's.",
            },
            "--metadata": _METADATA,
            "--json": JSON,
        },
        (Thresholds,),
        show="text.release:show_verdict",
    ),
    "push": Command(
        "Copy a blessed export to the folder that is served.",
        {
            "model": _MODEL,
            "--to": {"required": True, "metavar": "SERVING", "help": "The folder that is served."},
            "--metadata": _METADATA,
        },
        writes=True,
    ),
    "rollback": Command(
        "Withdraw the version that was pushed last.",
        {"serving": {"help": "A folder that push wrote."}},
        show="text.release:show_rollback",
    ),
    "serve": Command(
        "Answer TF Serving's REST and gRPC requests, always with the highest version that loads.",
        {"model": _EITHER},
        (ServeOptions,),
    ),
    "lineage": Command(
        "Trace a version back to its run, options, dataset and input files.",
        {"model": _EITHER, "--metadata": _METADATA, "--json": JSON},
        show="text.release:show_lineage",
    ),
    "run": Command(
        "Partition, train, evaluate, export, bless and push, skipping what is up to date.",
        {
            "pipeline": {"help": "A TOML file with a table for each stage."},
            "--out": {"help": "The folder to work in, instead of the file's own."},
            "--json": JSON,
        },
        show="text.release:show_pipeline",
    ),
}
