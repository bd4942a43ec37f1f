"""Opens a stored run's rows from its folder alone, as Ray's workers must."""

import contextlib
import functools
import threading
from pathlib import Path
from typing import Any

from pipelines.clients.store import ClientStore
from pipelines.loading.encoder import stored_encoder
from pipelines.loading.server_data import ServerData
from pipelines.privacy.public_view import PublicDatasetView
from pipelines.runs.ledger import is_private
from pipelines.runs.run import Run
from pipelines.training.config import RunConfig
from pipelines.training.setup import stored_method
from tff_algos import runtime


def server_data_of(run: Run, cache_megabytes: int) -> ServerData:
    """Returns the server's rows of a stored run, encoded as that run encodes them."""
    private = is_private(run.manifest["options"])
    dataset = PublicDatasetView(run.dataset()) if private else run.dataset()
    return ServerData(dataset, stored_encoder(run), cache_megabytes)


def open_store(path: Path, cache_megabytes: int) -> runtime.ClientStore:
    """Opens the clients of the run at `path`. Its method is built only if a round needs it."""
    run = Run(path)
    server = server_data_of(run, cache_megabytes)

    @functools.cache
    def process() -> Any:
        with runtime.using(runtime.LocalRuntime(1)):
            config = RunConfig.of(run.dataset(), run.manifest["options"])
            return stored_method(config, run)[1].process

    building = threading.Lock()

    def make_member(rows: Any, **arguments: Any) -> Any:
        with building:  # or each of a worker's threads would build it
            built = process()
        return built.client(rows, **arguments)

    return ClientStore(
        server.dataset,
        server.encoder,
        path,
        make_member,
        cache_megabytes=cache_megabytes,
        cohort_size=run.manifest["options"]["clients_per_round"],
    )


def serving(
    store: runtime.ClientStore, run: Run, cache_megabytes: int
) -> contextlib.AbstractContextManager[None]:
    """Loads clients from `store` in a `with` block. Ray's workers open the run themselves."""
    return runtime.serving(
        store, functools.partial(open_store, run.path.resolve(), cache_megabytes)
    )
