"""Connects a run to its real sites, if it has any."""

import contextlib
import contextvars
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.federation.connection import open_session
from pipelines.options.training import RuntimeOptions
from pipelines.runs.run import Run

if TYPE_CHECKING:  # it needs the extra `sites`
    from pipelines.federation.run_at_sites import RunAtSites

_current = contextvars.ContextVar["RunAtSites | None"]("run_at_sites", default=None)


@contextlib.contextmanager
def connected(
    dataset: Dataset, options: RuntimeOptions, run: Run | None
) -> Iterator["RunAtSites | None"]:
    """Yields the sites of a stored `run` or a new one, or None in a simulation."""
    _check(dataset, vars(options))
    if not dataset.sites:
        yield None
        return
    from pipelines.federation.run_at_sites import RunAtSites

    with open_session(dataset, options) as session:
        session.waits_for_all = not run
        sites = RunAtSites(session, run.manifest["run_id"] if run else secrets.token_hex(8))
        token = _current.set(sites)
        try:
            yield sites
        finally:
            _current.reset(token)


def current() -> "RunAtSites | None":
    """Returns what the enclosing `connected` has yielded."""
    return _current.get()


def _check(dataset: Dataset, options: dict[str, object]) -> None:
    if not dataset.sites:
        if options["min_sites"]:
            raise InputError("--min_sites is for real sites. To simulate, try --client_dropout.")
    elif options["runtime"] != "local":
        raise InputError("The clients run at their sites. Leave out --runtime.")
    elif options.get("strategy") in ("mirrored", "spread"):
        raise InputError("Each site trains on one device. Leave out --strategy.")
    elif options.get("diagnostics"):
        raise InputError("--diagnostics samples rows, which no real site allows. Leave it out.")
    elif options.get("compress_bits") and options.get("update_clip"):
        raise InputError(
            "The coordinator can't check the clip of a compressed update. Leave out "
            "--compress_bits or --update_clip."
        )
