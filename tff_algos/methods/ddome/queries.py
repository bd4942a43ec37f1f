"""What DDOME asks its clients about their embeddings before the first round."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.structures import Weights, size_in_bytes
from keras_models.experts import routing
from keras_models.experts.routing import CommonExpert
from tff_algos.methods.ddome.options import DdomeRunOptions
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import PerClient, Sum
from tff_algos.runtime import ClientHandle, registered
from tff_algos.templates.setting import FederatedSetting, sample

_MAX_CLIENTS = 2000  # that a survey asks
Rows = tuple[tf.Tensor, tf.Tensor]
RowsSpec = tuple[tf.TensorSpec, tf.TensorSpec]


class ClientSummary(NamedTuple):
    embedding: np.ndarray  # the mean over the client's rows
    label_counts: np.ndarray  # in a task without classes, all rows count as one label


class Moments(NamedTuple):
    """Sums over rows, of the common expert's features before they are standardised."""

    rows: int
    sums: np.ndarray
    products: np.ndarray  # [width, width], or only its diagonal


class Survey:
    """Queries a sample of the training clients, and counts the bytes that this takes."""

    def __init__(self, options: DdomeRunOptions, setting: FederatedSetting) -> None:
        self.options, self.setting = options, setting
        self.clients = sample(setting.random(0), list(setting.population.ids), _MAX_CLIENTS)
        self.traffic = {"bytes_down": 0, "bytes_up": 0}

    @functools.cached_property
    def expert(self) -> Network:
        """The first expert's network, which says what a client's rows look like."""
        return Network(self.setting.start_model(self.options.expert_names(self.setting.model)[0]))

    @functools.cached_property
    def embedder(self) -> Network:
        """The common expert's network, with its weights."""
        name, classes = self.options.common_name(self.setting.model), self.expert.classes
        embedder = build_embedder(dataclasses.asdict(self.setting.specs[name]), classes)
        trained = routing.embedder(self.setting.start_model(name), classes)
        embedder.set_weights(trained.get_weights())
        return embedder

    @functools.cached_property
    def common(self) -> CommonExpert:
        """The common expert. If the server has no rows, the clients' sums standardise it."""
        if common := common_expert_at_server(self.setting, self.embedder):
            return common
        rows, sums, squares = self.moments([self.clients], diagonal=True)[0]
        return standardized(self.embedder.get_weights(), rows, sums / rows, squares / rows)

    @functools.cached_property
    def summaries(self) -> dict[int, ClientSummary]:
        """The summary of each client that answers. The server sees every one."""
        query = build_summary(self.embedder, self.expert.rows_spec, self.expert.classes)
        results = query(self.common, handles(self.clients))["summary"]
        answers = zip(self.clients, results, strict=True)
        summaries = {number: summary for number, summary in answers if summary is not None}
        self.count(len(summaries), self.common.weights, next(iter(summaries.values())))
        return summaries

    def moments(
        self,
        kinds: Sequence[Sequence[int]],
        embedders: Sequence[Network] = (),
        *,
        diagonal: bool = False,
    ) -> list[Moments]:
        """Returns the moments of each list of clients in `kinds`.

        The features are the common expert's, or else those of all `embedders` side by side.
        """
        embedders = [*embedders] or [self.embedder]
        weights = [embedder.get_weights() for embedder in embedders]
        secure_sum = self.setting.training.aggregation.options.secure_sum
        query = build_moments(embedders, self.expert.rows_spec, diagonal, secure_sum)
        moments = [query(weights, handles(clients))["moments"] for clients in kinds]
        self.count(sum(map(len, kinds)), weights, moments[0])
        return moments

    def count(self, clients: int, sent: Any, answer: Any) -> None:
        """Adds to `traffic` what passes if so many clients get `sent` and return `answer`."""
        self.traffic["bytes_down"] += clients * size_in_bytes(sent)
        self.traffic["bytes_up"] += clients * size_in_bytes(answer)


def common_expert_at_server(setting: FederatedSetting, embedder: Network) -> CommonExpert | None:
    """Standardises `embedder` by the plan or the server's rows, or returns None without both."""
    if "embedding_mean" in setting.plan:
        mean_and_scale = setting.plan["embedding_mean"], setting.plan["embedding_scale"]
        return CommonExpert(embedder.get_weights(), *np.asarray(mean_and_scale, np.float32))
    if "pretrain" in setting.population.pools:
        return CommonExpert.fit(embedder, setting.server_rows("pretrain")[0])
    return None


def standardized(weights: Weights, rows: int, mean: Any, mean_square: Any) -> CommonExpert:
    """Returns the common expert whose features have this mean and mean square on `rows` rows."""
    variance = np.maximum(mean_square - mean**2, 0)
    return CommonExpert.of(weights, mean.astype(np.float32), variance.astype(np.float32), int(rows))


def handles(clients: Sequence[int]) -> list[ClientHandle]:
    return [ClientHandle(number, "rows") for number in clients]


@registered
def build_embedder(spec: dict[str, Any], classes: int) -> Network:
    """Returns the common expert's network with random weights, so that a site can build it too."""
    return routing.embedder(ModelSpec.from_json(spec).build(), classes)


@registered
def build_moments(
    embedders: list[Network], rows_spec: RowsSpec, diagonal: bool, secure_sum: bool
) -> tff.Computation:
    """`([Weights]@SERVER, {<x, y>}@CLIENTS -> <moments=Moments@SERVER>)`"""

    @tff.tensorflow.computation([embedder.weight_spec for embedder in embedders], rows_spec)
    def add_up(weights: list[Weights], rows: Rows) -> dict[str, Moments]:
        pairs = zip(embedders, weights, strict=True)
        features = [embedder.infer(held, rows[0], "features") for embedder, held in pairs]
        x = tf.cast(tf.concat(features, axis=1), tf.float64)
        products = tf.reduce_sum(x**2, 0) if diagonal else tf.matmul(x, x, transpose_a=True)
        return {"moments": Moments(tf.shape(x)[0], tf.reduce_sum(x, 0), products)}

    return build_query(add_up, {"moments": Sum()}, secure_sum=secure_sum)


@registered
def build_summary(embedder: Network, rows_spec: RowsSpec, classes: int) -> tff.Computation:
    """`(CommonExpert@SERVER, {<x, y>}@CLIENTS -> <summary={ClientSummary}@CLIENTS>)`"""

    @tff.tensorflow.computation(CommonExpert.spec(embedder), rows_spec)
    def summarize(common: CommonExpert, rows: Rows) -> dict[str, ClientSummary]:
        x, y = rows
        labels = tf.one_hot(y, classes) if y.shape.rank == 1 else tf.ones([tf.shape(y)[0], 1])
        embedding = tf.reduce_mean(common.embed(embedder, x), 0)
        return {"summary": ClientSummary(embedding, tf.reduce_sum(labels, 0))}

    return build_query(summarize, {"summary": PerClient()})
