"""The round of every method with one shared model: broadcast, train, average, update."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Update, Weights
from tff_algos import runtime
from tff_algos.aggregators.mean import WeightedFactory
from tff_algos.client.context import ClientContext
from tff_algos.client.step import Optimizer
from tff_algos.core.types import Client, ClientResult, ServerState, client_spec
from tff_algos.options.rounds import ALL_FEATURES
from tff_algos.rounds.process import Process, apply_update
from tff_algos.rounds.query import build_query
from tff_algos.rounds.round import Blocks, ClientOutput, Round
from tff_algos.rounds.uploads import Mean, PerClient, Upload
from tff_algos.templates.method import Method, OptionsT

ClientUpdate = Callable[[Network, Weights, ClientContext], ClientResult]
# For a client update that only returns the result of one `context.train`, on `context.loss`.
ONE_RUN = Blocks(padded=True, pooled=True)


def supervised_update(
    network: Network, weights: Weights, context: ClientContext, **settings: Any
) -> ClientResult:
    """Trains `weights` on the client's rows with the task's loss. It is FedAvg's client update."""
    return ClientResult.of(context.train_model(network, weights, **settings), weights)


class AveragingRound(Round):
    """Clients train the server's model, and the server applies the mean of their updates.

    Args:
        network: The model.
        client_update: Trains the server's weights on one client.
        blocks: How `client_update` may run in blocks.
        aggregator: Replaces the mean that the run's options ask for.
        server_optimizer: Applies the mean update. By default it is added as it is.
    """

    untraced = ("_aggregator", "optimizer")

    def __init__(
        self,
        network: Network,
        client_update: ClientUpdate = supervised_update,
        blocks: Blocks | None = ONE_RUN,
        *,
        aggregator: WeightedFactory | None = None,
        server_optimizer: Optimizer | None = None,
    ) -> None:
        self.network, self._client_update, self._blocks = network, client_update, blocks
        self._aggregator = aggregator
        self.optimizer = server_optimizer or tff.learning.optimizers.build_sgdm(1.0)

    def initial_optimizer(self) -> Any:
        return self.optimizer.initialize(self.network.weight_spec.trainable)

    def client_step(self, received: Weights, _: Any, context: ClientContext) -> ClientOutput:
        trained = self._client_update(self.network, received, context)
        update = Update.between(received, trained.weights)
        return ClientOutput({"model": update}, trained.loss, trained.steps)

    def uploads(self) -> dict[str, Upload]:
        return {"model": Mean(factory=self._aggregator)}

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        moments, new = apply_update(self.optimizer, state.optimizer, state.model, totals["model"])
        model = Weights(self.network.constrain(new.trainable), new.statistics, state.model.frozen)
        return state._replace(model=model, optimizer=moments)

    def blocks(self) -> Blocks | None:
        return self._blocks


class AveragingMethod(Method[OptionsT, Process]):
    """A method that differs from FedAvg only in its client update or its server optimizer.

    Attributes:
        trains_in_blocks: Whether `client_update` only returns the result of one `context.train`,
            on a loss from `context.loss`. Small clients of different sizes can then train in one
            call. Otherwise only clients of equal size can.
    """

    features = ALL_FEATURES
    trains_in_blocks = False
    untraced: ClassVar[tuple[str, ...]] = ("setting", "process")

    @abc.abstractmethod
    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        """Trains the server's weights on one client's rows. It is traced once, as a graph.

        Args:
            network: The model, as a function of its weights.
            weights: The server's weights.
            context: The client's rows, its seed and its training loop.

        Returns:
            The client's new weights, its mean loss and its number of steps.
        """

    def server_optimizer(self) -> Optimizer | None:
        """Returns the optimizer that applies the mean update. With None it is added as it is."""
        return None

    def blocks(self, network: Network) -> Blocks | None:
        """Says how `client_update` may run for a block of clients."""
        return ONE_RUN if self.trains_in_blocks else Blocks()

    def build(self) -> Process:
        network, optimizer = Network(self.setting.start_model()), self.server_optimizer()
        round = AveragingRound(
            network, self.client_update, self.blocks(network), server_optimizer=optimizer
        )
        return Process(round, self.setting.training)

    def local_models(
        self, state: ServerState, clients: list[runtime.ClientHandle]
    ) -> list[Weights]:
        """Returns the model that each of these simulated clients would train in the next round."""
        network = self.process.network

        @tff.tensorflow.computation((network.weight_spec, tf.int32), client_spec(network))
        def train(received: tuple[Weights, tf.Tensor], client: Client) -> dict[str, Weights]:
            weights, round_number = received
            context = self.setting.training.client_context(client, round_number, network.task)
            return {"model": self.client_update(network, weights, context).weights}

        query = build_query(train, {"model": PerClient(leaves_site=False)})
        return query((state.model, state.round), clients)["model"]
