"""Runs one command, prints its result, and turns bad input into one message and status 2."""

import atexit
import contextlib
import gc
import importlib.machinery
import io
import json
import logging
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import app

import pipelines
from keras_models.base.errors import InputError
from keras_models.base.import_hooks import around_import, deferring
from pipelines.cli.commands import COMMANDS
from pipelines.cli.parser import parse, require_folders
from pipelines.sites.protocol import TIMED_LOG
from tfx_artifacts.store import folders

# TensorFlow, Keras and TFF import these, and few runs use them. Their importers only call them, or
# name them in annotations. Check that when a version changes.
_SELDOM_USED = (
    "boto3",
    "botocore",
    "botocore.exceptions",
    "dp_accounting",
    "fsspec",
    "h5py",
    "keras.src.wrappers",
    "keras.src.wrappers.sklearn_wrapper",
    "matplotlib",
    "matplotlib.pyplot",
    "pandas",
    "requests",
    "scipy",
    "scipy.io",
    "scipy.sparse",
)


def run() -> None:
    """Runs the `fedweave` program."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so drafts are removed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that know only ASCII
    prepare_process()
    app.run(lambda _: main(sys.argv[1:]), argv=sys.argv[:1])


def main(words: list[str]) -> int:
    """Runs the command line `words`, and returns its exit status."""
    _configure_logging()
    status = 0
    try:
        require_folders(words)
        status = _execute(*parse(words))
        sys.stdout.flush()
    except InputError as error:
        return _fail(str(error))
    except BrokenPipeError:  # as in `fedweave inspect data --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno not in folders.DISK_FULL:
            return _fail(str(folders.unusable(error)))
        where = f"{error.filename}: " if error.filename else ""
        then = "continue with --resume" if words[0] == "train" else "try again"
        return _fail(f"{where}{error.strerror}. Free some space, and {then}.")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] in ("nvflare", "msgpack", "cryptography"):
            return _fail("Real sites need NVIDIA FLARE. Install fedweave's extra `sites`.")
        if error.name not in ("tensorflow_federated", "tensorflow_privacy"):
            raise
        from pipelines.reports.doctor import INSTALL_TFF

        return _fail(f"This command needs TensorFlow Federated. Install it with:\n  {INSTALL_TFF}")
    except KeyboardInterrupt:
        print("Interrupted." + " Continue with --resume." * (words[0] == "train"), file=sys.stderr)
        return 130
    return status


def _execute(command: str, arguments: dict[str, Any]) -> int:
    """Runs a command and prints its result.

    It returns 1 if a model was not blessed, so that `bless && push` works, if a method of a
    comparison failed, or if `status` or `audit` found a fault. Otherwise it returns 0.
    """
    from pipelines.reports import documents

    as_json = arguments.pop("json", False)
    if _works_with_sites(command, arguments):
        logging.getLogger("fedweave").handlers[0].setFormatter(logging.Formatter(*TIMED_LOG))
    result = getattr(pipelines, command)(**arguments)
    if as_json:
        print(json.dumps(result))
    elif show := COMMANDS[command].show:
        pkgutil.resolve_name(f"pipelines.reports.{show}")(result)
    if COMMANDS[command].writes and not as_json:
        documents.say(f"Wrote {result if isinstance(result, os.PathLike) else arguments['out']}")
    fields = result if isinstance(result, dict) else {}
    is_bad = any(fields.get(verdict) is False for verdict in ("blessed", "healthy", "intact"))
    return int(is_bad or bool(fields.get("failures")))


def _works_with_sites(command: str, arguments: dict[str, Any]) -> bool:
    has_kit = "data" in arguments and folders.kind_of(Path(arguments["data"])) == "kit"
    return has_kit or command in ("coordinator", "site", "run")


def _fail(message: str) -> int:
    from pipelines.reports.documents import printable

    print(f"fedweave: {printable(message)}", file=sys.stderr)
    return 2


def _configure_logging() -> None:
    """Shows fedweave's messages, and hides the libraries' notices, which a user can't act on."""
    logging.getLogger().setLevel(logging.ERROR)
    for noisy in ("absl", "tensorflow"):
        logging.getLogger(noisy).addFilter(lambda record: record.levelno >= logging.ERROR)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    ours = logging.getLogger("fedweave")
    ours.handlers, ours.propagate = [logging.StreamHandler()], False
    ours.setLevel(logging.INFO)


def prepare_process() -> None:
    """Makes the command start sooner. It changes the whole process, so no library calls it."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    for library in ("tensorflow", "keras", "tf_keras", "tensorflow_federated"):
        around_import(library, _importing_quickly)
    atexit.register(gc.freeze)  # or Python spends a second on collecting TensorFlow's modules


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        with deferring([*filter(_can_defer, _SELDOM_USED)]):
            yield
    finally:
        gc.freeze()  # or every full collection would walk the million objects of these modules
        if collecting:
            gc.enable()


def _can_defer(name: str) -> bool:
    """Tests whether a module is installed and not yet imported. A missing one must still fail."""
    library = name.partition(".")[0]
    if library == "keras":
        return True
    return library not in sys.modules and bool(importlib.machinery.PathFinder.find_spec(library))
