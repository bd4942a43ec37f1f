"""`Federation`: where a command's clients are. They are simulated here, or at real sites."""

import abc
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
from pipelines.runs.run import Run
from pipelines.training import devices
from tff_algos import runtime
from tff_algos.templates.method import Method


class Federation(abc.ABC):
    """A dataset and the way to reach its clients. Training and evaluation know nothing more.

    The methods that are not abstract do nothing, which suits a simulation.

    Attributes:
        dataset: The clients' roster, the columns and the server's rows.
        is_simulated: Whether the clients' rows are on this machine.
    """

    is_simulated: bool

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @abc.abstractmethod
    def connected(
        self, options: RuntimeOptions, run_folder: Path | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Opens the runtime and reaches the clients, for the length of a `with` block. The other
        methods work only inside that block.

        Args:
            options: The command's options. Those that this federation can't honour are refused.
            run_folder: The run that the clients will work for, which need not exist yet.
        """

    @abc.abstractmethod
    def clients(
        self, server: ServerData, options: dict[str, Any], method: Method | None = None
    ) -> runtime.ClientStore:
        """Returns the store through which `runtime.serving` reaches the clients.

        Args:
            server: Its encoder is the one that clients apply to their rows.
            options: All options of the run.
            method: The method that clients train. Without it they only answer queries.
        """

    def manifest_entries(self) -> dict[str, Any]:
        """Returns what a new run's manifest must hold for its clients to recognise it later."""
        return {}

    def training(self, run: Run, predictor: Predictor) -> contextlib.AbstractContextManager[None]:
        """Returns a context that encloses all remaining rounds of a run with that predictor."""
        return contextlib.nullcontext()

    def in_round(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that encloses one round's training, but not its validation."""
        return contextlib.nullcontext()

    def committed(self, run: Run) -> None:  # noqa: B027
        """Tells the clients that the run has a new checkpoint."""

    def measured_traffic(self) -> dict[str, int]:
        """Returns the `bytes_down` and `bytes_up` of real messages since the last call, if any."""
        return {}

    def completed(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Returns a run's summary, with what only the federation knows added."""
        return summary


class SimulatedFederation(Federation):
    """Clients whose rows are in the dataset's folder. They run in this process, or on Ray."""

    is_simulated = True

    @contextlib.contextmanager
    def connected(self, options: RuntimeOptions, run_folder: Path | None = None) -> Iterator[None]:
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
    ) -> ClientStore:
        if server not in self._stores:
            self._stores[server] = ClientStore(
                server.dataset,
                server.encoder,
                self._run_folder,
                None,
                cache_megabytes=self._cache_megabytes,
                cohort_size=options["clients_per_round"],
            )
        store = self._stores[server]
        return store.with_members(method.process.client) if method else store
