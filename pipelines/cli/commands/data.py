"""The commands that read users' files, and the two that a new user starts with."""

from pipelines.cli.commands.command import JSON, Command, out
from pipelines.data.options import PartitionOptions, PredictOptions

INPUT = {
    "help": "A CSV, TSV, Excel, Parquet, JSON Lines, TFRecord or .npz file, gzipped or not; a "
    "folder or a quoted glob of those or of images; or tfds:NAME."
}
COMMANDS = {
    "demo": Command(
        "Run every stage on a small dataset that needs no download.",
        {
            "--out": {"help": "The folder to write. Default: fedweave-demo."},
            "--sites": {"action": "store_true", "help": "Run four real sites on this machine."},
        },
    ),
    "partition": Command(
        "Split data into clients, with Beam. Beam's own options follow a --.",
        {"input": INPUT, "--out": out("The dataset folder to write.")},
        (PartitionOptions,),
        show="inspect:show_folder",
        writes=True,
    ),
    "inspect": Command(
        "Describe a dataset, run or export.",
        {
            "folder": {"help": "A folder that fedweave wrote."},
            "--json": JSON,
            "--picture": {
                "metavar": "FILE",
                "help": "Draw a dataset's clients as .png, .svg or .pdf.",
            },
        },
        show="inspect:show",
    ),
    "predict": Command(
        "Predict each row of a file with an export.",
        {
            "model": {"help": "A folder that export wrote."},
            "input": INPUT,
            "--out": out("The CSV file to write."),
        },
        (PredictOptions,),
        writes=True,
    ),
}
