"""What a worker on another machine needs to load a run's clients. It builds that from the run."""

import functools
from pathlib import Path

from pipelines.clients.store import Feed
from pipelines.loading.encoder import stored_encoder
from pipelines.privacy.public_view import PublicDatasetView
from pipelines.runs.ledger import is_private
from pipelines.runs.run import Run
from pipelines.training.config import RunConfig
from pipelines.training.setup import set_up
from tff_algos import runtime
from tff_algos.templates.method import Method


def feed_of(run: Run, cache_megabytes: int) -> Feed:
    options = run.manifest["options"]
    dataset = PublicDatasetView(run.dataset()) if is_private(options) else run.dataset()
    return Feed(dataset, cache_megabytes, options["clients_per_round"], stored_encoder(run))


def share(run: Run, cache_megabytes: int, feed: Feed, method: Method | None = None) -> None:
    """Lets these be pickled, as the run's path."""
    feed.recipe = _feed_at, (run.path.resolve(), cache_megabytes)
    if method:
        method.recipe = _method_at, (run.path.resolve(),)


@functools.lru_cache(maxsize=1)
def _feed_at(path: Path, cache_megabytes: int) -> Feed:
    return feed_of(Run(path), cache_megabytes)


@functools.lru_cache(maxsize=1)
def _method_at(path: Path) -> Method:
    run = Run(path)
    with runtime.using(runtime.LocalRuntime(1)):
        config = RunConfig.of(run.dataset(), run.manifest["options"])
        return set_up(config.dataset, config, run)[1]
