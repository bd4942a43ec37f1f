"""Describes each command: its arguments, its options and how its result is printed.

A command runs the function of the same name in `pipelines`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_models.base.options import Options
from keras_models.generation.options import GenerateOptions
from pipelines.data.options import PartitionOptions, PredictOptions
from pipelines.options.commands import (
    CompareOptions,
    ExportOptions,
    JoinOptions,
    MergeOptions,
    ProvisionOptions,
    SitePolicy,
)
from pipelines.options.training import EvaluateOptions, TrainOptions
from tff_algos.options.local import LocalOptions
from tfx_artifacts.release.blessing import Thresholds
from tfx_artifacts.server.options import ServeOptions

Argument = dict[str, Any]  # the keywords of argparse's `add_argument`


@dataclasses.dataclass(frozen=True)
class Command:
    help: str  # its first sentence is the summary in `fedweave --help`
    arguments: Mapping[str, Argument]  # by name or flag
    options: tuple[type[Options], ...] = ()  # each field becomes a flag
    show: str | None = None  # the function that prints the result, under `pipelines.reports`
    writes: bool = False  # whether it ends by saying which path it wrote


def _argument(help: str, metavar: str | None = None, **settings: Any) -> Argument:
    return {"help": help, "metavar": metavar, **settings}


def _switch(help: str) -> Argument:
    return {"help": help, "action": "store_true"}


def _out(help: str) -> Argument:
    return _argument(help, required=True)


_INPUT = _argument(
    "A CSV, TSV, Excel, Parquet, JSON Lines, ARFF, TFRecord or .npz file, gzipped or not; a folder "
    "or a quoted glob of such files or of images; client data of LEAF or TFF; or tfds:NAME."
)
_DATA = _argument("A folder that partition wrote, or a coordinator's kit.")
_RUN = _argument("A folder that train wrote.")
_EXPORT = _argument("A folder that export wrote, or one version in it.")
_EXPORT_OR_SERVING = _argument("A folder that export or push wrote, or one version in it.")
_KIT = _argument("The coordinator's kit: KITS/coordinator.")
_JSON = _switch("Print the whole result as JSON.")
_METADATA = _argument(
    "The lineage store: an SQLite file, or a .pbtxt file with a ConnectionConfig of ML Metadata. "
    "Default: lineage.sqlite in the folder of exports.",
    "FILE",
)
_SETTINGS = {
    "--config": _argument("A TOML file of options. Flags override it.", "FILE"),
    "--set": _argument("Set any option by its name.", "NAME=VALUE", action="append"),
}
_TRIALS = {
    "data": _DATA,
    "--out": _out("The folder to write. If it exists, the work in it is continued."),
    "--over": _argument(
        "Values of an option to try. The best is chosen on validation data. Repeat it for a grid.",
        "NAME=A,B",
        action="append",
    ),
    "--json": _JSON,
    **_SETTINGS,
}

COMMANDS = {
    "demo": Command(
        "Run every stage on a small dataset that needs no download.",
        {
            "--out": _argument("The folder to write. Default: fedweave-demo."),
            "--sites": _switch("Run a federation of four real sites on this machine instead."),
        },
    ),
    "partition": Command(
        "Split your data into clients. Options for Apache Beam go after a --.",
        {"input": _INPUT, "--out": _out("The dataset folder to write.")},
        (PartitionOptions,),
        show="inspect:show_folder",
        writes=True,
    ),
    "inspect": Command(
        "Describe a dataset, run or export, or compare the sites' columns.",
        {
            "folder": _argument("A folder that fedweave wrote, or a coordinator's kit."),
            "--json": _JSON,
            "--picture": _argument("Draw a dataset's clients in this .png, .svg or .pdf.", "FILE"),
        },
        show="inspect:show",
    ),
    "predict": Command(
        "Use an export to predict each row of a file.",
        {
            "model": _EXPORT_OR_SERVING,
            "input": _INPUT,
            "--out": _out("The CSV file or .npz to write, or a folder for masks."),
        },
        (PredictOptions,),
        writes=True,
    ),
    "train": Command(
        "Train a model and evaluate it. Without --method, the run chooses its options. To list a "
        "method's own, run --method NAME --help.",
        {
            "data": _DATA,
            "--out": _out("The run folder to write."),
            "--resume": _switch("Continue the run in --out, or start it if there is none."),
            **_SETTINGS,
        },
        (TrainOptions, LocalOptions),
        show="text.run:show_summary",
        writes=True,
    ),
    "models": Command(
        "List the built-in models and their sizes.",
        {"data": _argument("List only the models that fit it.", nargs="?"), "--json": _JSON},
        show="text.commands:show_models",
    ),
    "evaluate": Command(
        "Score a run again, or an export on other data. A real site that never trained the export "
        "is scored on all its rows.",
        {
            "run": _argument("A folder that train wrote or, with DATA, one that export wrote."),
            "data": _argument("A dataset, a coordinator's kit or a site's state.", nargs="?"),
            "--json": _JSON,
        },
        (EvaluateOptions,),
        show="text.evaluation:show_evaluation",
    ),
    "sweep": Command(
        "Try several settings of one method, and list their validation scores and traffic.",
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
        "Write report.html, a page of charts and tables, in the folder of a run or comparison.",
        {"folder": _argument("A folder that train or compare wrote.")},
        writes=True,
    ),
    "doctor": Command(
        "List what is installed, and say why a GPU is not in use.",
        {"--json": _JSON},
        show="doctor:show_doctor",
    ),
    "join": Command(
        "Train and export a personal model for a new client, from a finished run.",
        {
            "run": _RUN,
            "input": _argument("The client's labelled rows, in any format that partition reads."),
            "--out": _out("The folder to write the next version in."),
        },
        (JoinOptions,),
        writes=True,
    ),
    "merge": Command(
        "Merge Keras models that were fine-tuned from one base model.",
        {
            "tuned": _argument("The fine-tuned .keras models.", nargs="+"),
            "--base": _argument("The .keras model that they started from.", "FILE", required=True),
            "--out": _out("The .keras file to write."),
        },
        (MergeOptions,),
        writes=True,
    ),
    "export": Command(
        "Write a run's model as a SavedModel.",
        {
            "run": _RUN,
            "--out": _out("The folder to write the next version in, or a FILE.keras."),
            "--metadata": _METADATA,
        },
        (ExportOptions,),
        writes=True,
    ),
    "generate": Command(
        "Continue a text with a next-token export.",
        {
            "model": _EXPORT_OR_SERVING,
            "--prompt": _argument("The text to continue.", "TEXT", default=""),
            "--context": _argument(
                "A sample of a client's text, from which a routed export chooses its experts. By "
                "default it chooses from the prompt.",
                "FILE",
            ),
            "--json": _JSON,
        },
        (GenerateOptions,),
        show="text.commands:show_generated",
    ),
    "bless": Command(
        "Check on validation data that an export is fit to serve. If not, the exit status is 1.",
        {
            "model": _EXPORT,
            "data": _argument("A dataset's folder, a coordinator's kit or a site's state folder."),
            "--against": _argument("Require it to be no worse than the model here.", "SERVING"),
            "--metric": _argument("The metric to judge by. Default: the run's metric.", "NAME"),
            "--metadata": _METADATA,
            "--json": _JSON,
        },
        (Thresholds,),
        show="text.commands:show_verdict",
    ),
    "push": Command(
        "Copy a blessed export to the folder that is served.",
        {
            "model": _EXPORT,
            "--to": _argument("The folder that is served.", "SERVING", required=True),
            "--metadata": _METADATA,
        },
        writes=True,
    ),
    "rollback": Command(
        "Withdraw the version that was pushed last.",
        {"serving": _argument("A folder that push wrote.")},
        show="text.commands:show_rollback",
    ),
    "serve": Command(
        "Serve an export over TF Serving's REST and gRPC APIs. It watches the folder, and always "
        "serves the highest version that loads.",
        {"model": _EXPORT_OR_SERVING},
        (ServeOptions,),
    ),
    "lineage": Command(
        "Trace a version back to its run, options, dataset, input files and sites.",
        {
            "model": _argument(
                "A folder that export or push wrote, or one version in it. A run names its sites, "
                "and a coordinator's kit lists all its models."
            ),
            "--metadata": _METADATA,
            "--json": _JSON,
        },
        show="text.commands:show_lineage",
    ),
    "run": Command(
        "Partition, train, evaluate, export, bless and push, skipping what is up to date.",
        {
            "pipeline": _argument("A TOML file with a table of options for each stage."),
            "--out": _argument("The folder to work in. It overrides `out` in the file."),
            "--json": _JSON,
        },
        show="text.commands:show_pipeline",
    ),
    "provision": Command(
        "Write the kits of a real federation, add a site to it, or renew a certificate.",
        {"--out": _out("The folder of the kits.")},
        (ProvisionOptions,),
        writes=True,
    ),
    "coordinator": Command(
        "Relay messages between the sites and `train`. It runs until it is stopped.", {"kit": _KIT}
    ),
    "site": Command(
        "Hold one site's rows, and work on them for the coordinator. It runs until it is stopped.",
        {
            "kit": _argument("This site's kit, such as KITS/sites/a."),
            "input": _INPUT,
            "--state": _argument(
                "The folder for this site's rows, private models and log of messages.",
                "DIR",
                required=True,
            ),
        },
        (SitePolicy, PartitionOptions),
    ),
    "job": Command(
        "Write a run as a job for an NVIDIA FLARE system that is already running.",
        {
            "--out": _out("The job folder to write. The run gets the same name."),
            "--sites": _argument("The names of FLARE's clients, as a,b,c.", required=True),
            **_SETTINGS,
        },
        (TrainOptions, LocalOptions),
        writes=True,
    ),
    "revoke": Command(
        "Shut a site out of a federation, and list the models that have learnt from it.",
        {"kit": _KIT, "site": _argument("The site's name."), "--json": _JSON},
        show="text.operations:show_revocation",
    ),
    "status": Command(
        "Show who is online, and how far each run is. If the coordinator or the site is not "
        "healthy, the exit status is 1.",
        {"folder": _argument("The coordinator's kit, or a site's --state."), "--json": _JSON},
        show="text.operations:show_status",
    ),
    "audit": Command(
        "Show what has left a site, and check its log. If that was changed, the exit status is 1.",
        {
            "state": _argument("The site's --state folder."),
            "--out": _argument("A new folder for the contents, as JSON and .npy files.", "DIR"),
            "--run": _argument("List and write only the messages of the run with this id.", "ID"),
            "--head": _argument(
                "An entry that the log must hold, as the coordinator's status shows it.", "N:HASH"
            ),
            "--json": _JSON,
        },
        show="text.operations:show_audit",
    ),
}
