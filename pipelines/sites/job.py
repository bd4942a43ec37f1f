"""`job`: a run as a job for a FLARE system that is already running. A job holds no code."""

import logging
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.options.commands import FILE_OPTIONS
from pipelines.training.config import parse_training_options
from tfx_artifacts.store import folders

COMPONENTS = "pipelines.sites.job_components"
SETTINGS = "fedweave.toml"  # in the folder `local` of each party's FLARE kit
_log = logging.getLogger("fedweave")


def job(out: str | PathLike[str], sites: str | Sequence[str], **options: Any) -> Path:
    """Writes a job for FLARE's `submit_job`.

    Args:
        out: The job's folder. Its name becomes the run's.
        sites: The names of the FLARE clients that take part.
        **options: The options of `train`, except those that name a file.

    Returns:
        The path `out`.
    """
    names = [name.strip() for name in (sites.split(",") if isinstance(sites, str) else sites)]
    if not all(names) or len({*names, "server"}) <= len(names):
        raise InputError("--sites takes the names of FLARE's clients, each once, such as a,b.")
    run = Path(out).resolve().name
    check_job(run, options)
    arguments = {"run": run, "sites": names, "options": options}
    files = {
        "meta.json": {
            "name": run,
            "deploy_map": {"app": ["server", *names]},
            "min_clients": len(names),
            "mandatory_clients": names,
        },
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "workflows": [{"id": "train", "path": f"{COMPONENTS}.Train", "args": arguments}],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": ["fedweave"], "executor": {"path": f"{COMPONENTS}.Site"}}],
        },
    }
    with folders.new_folder(Path(out)) as draft:
        (draft / "app" / "config").mkdir(parents=True)
        for name, content in files.items():
            folders.write_json(draft / name, content)
    _log.info("Submit it with FLARE's submit_job. Each party needs a local/%s.", SETTINGS)
    return Path(out)


def check_job(run: str, options: dict[str, Any]) -> None:
    """Checks a job's options. Whoever submits it must not be able to choose a server's path."""
    if not run.replace("-", "").replace("_", "").isalnum():
        raise InputError(f"A job can't be named {run!r}. Use letters, digits, - and _.")
    if named := [name for name in FILE_OPTIONS if options.get(name)]:
        raise InputError(
            f"A job can't name a file. The server's operator sets {named[0]} in local/{SETTINGS}."
        )
    parse_training_options(options)
