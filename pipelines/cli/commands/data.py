"""The commands that read users' files, and the two that a new user starts with."""

from pipelines.cli.commands.command import JSON, Command, out
from pipelines.data.options import PartitionOptions, PredictOptions

_INPUT = {"help": "A CSV or .npz file."}
COMMANDS = {
    "demo": Command(
        "Run every stage on a small dataset that needs no download.",
        {"--out": {"help": "The folder to write. Default: fedweave-demo."}},
    ),
    "partition": Command(
        "Deal a file out to clients, with Beam. Beam's own options follow a --.",
        {"input": _INPUT, "--out": out("The dataset folder to write.")},
        (PartitionOptions,),
        show="inspect:show_folder",
        writes=True,
    ),
    "inspect": Command(
        "Describe a dataset, run or export.",
        {"folder": {"help": "A folder that fedweave wrote."}, "--json": JSON},
        show="inspect:show",
    ),
    "predict": Command(
        "Predict each row of a file with an export.",
        {
            "model": {"help": "A folder that export wrote."},
            "input": _INPUT,
            "--out": out("The CSV file to write."),
        },
        (PredictOptions,),
        writes=True,
    ),
}
