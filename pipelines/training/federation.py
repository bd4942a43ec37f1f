"""`Federation`: where a command's clients are. They are simulated here, or at real sites."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.predictors.base import Predictor
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset
from pipelines.loading.server_data import ServerData
from pipelines.options.training import RuntimeOptions
from pipelines.privacy.statistics import Holders, SimulatedHolders
from pipelines.runs.run import Run
from pipelines.training import devices
from tff_algos import runtime
from tff_algos.templates.method import Method


class Federation:
    """A dataset and the way to reach its clients. Training and evaluation know nothing more.

    This class simulates the clients from the dataset's rows, in this process or on Ray. Its
    subclass `RealSites` reaches real ones, and needs the methods that do nothing here.
    """

    is_simulated = True

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.manifest_entries: dict[str, Any] = {}  # more for a new run, such as its id at sites

    def holders(self, options: dict[str, Any]) -> contextlib.AbstractContextManager[Holders]:
        """Reaches those who hold the rows, for the noisy statistics that a private run with these
        options starts from. It comes before `connected`."""
        return contextlib.nullcontext(SimulatedHolders(self.dataset, options))

    @contextlib.contextmanager
    def connected(self, options: RuntimeOptions, run_folder: Path | None = None) -> Iterator[None]:
        """Opens the runtime and reaches the clients. The other methods work only inside this
        `with` block. The clients work for the run in `run_folder`, which need not exist yet."""
        if options.min_sites:
            raise InputError("--min_sites is for real sites. To simulate, try --client_dropout.")
        self._run_folder, self._cache_megabytes = run_folder or Path(), options.cache_megabytes
        self._stores: dict[ServerData, ClientStore] = {}  # a run's trials share its cached rows
        try:
            with devices.open_runtime(options):
                yield
        finally:
            self._stores.clear()

    def clients(
        self, server: ServerData, options: dict[str, Any], method: Method | None = None
    ) -> runtime.ClientStore:
        """Returns the store through which `runtime.serving` reaches the clients of a run with these
        options. They use the encoder of `server`. Without a method they only answer queries."""
        if server not in self._stores:
            limits = self._cache_megabytes, options["clients_per_round"]
            store = ClientStore(server.dataset, server.encoder, self._run_folder, *limits)
            self._stores[server] = store
        store = self._stores[server]
        return store.with_members(method.process.client) if method else store

    def training(self, run: Run, predictor: Predictor) -> contextlib.AbstractContextManager[None]:
        """Returns a context that encloses all remaining rounds of a run with that predictor."""
        return contextlib.nullcontext()

    def in_round(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Returns a context that encloses one round's training, but not its validation."""
        return contextlib.nullcontext()

    def committed(self, run: Run) -> None:
        """Tells the clients that the run has a new checkpoint."""

    def measured_traffic(self) -> dict[str, int]:
        """Returns the bytes of real messages since the last call, if the run may record them."""
        return {}

    def completed(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Returns a run's summary, with what only the federation knows added."""
        return summary
