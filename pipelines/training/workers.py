"""What a worker on another machine needs to load a run's clients. It builds that from the run."""

import functools
from pathlib import Path

from pipelines.training.encoding import stored_encoder
from pipelines.training.feed import Feed
from pipelines.training.job import Job
from pipelines.training.privacy.blinded import BlindedDataset
from pipelines.training.privacy.ledger import is_private
from pipelines.training.run import Run
from pipelines.training.setup import set_up
from tff_algos import runtime
from tff_algos.method import Method


def feed_of(run: Run, cache_megabytes: int) -> Feed:
    options = run.manifest["options"]
    dataset = BlindedDataset(run.dataset()) if is_private(options) else run.dataset()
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
        job = Job.of(run.dataset(), run.manifest["options"])
        return set_up(job.dataset, job, run)[1]
