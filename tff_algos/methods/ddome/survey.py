"""Asks the clients about their embeddings before the first round, and finds the anchors."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.cluster import KMeans

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError, check_choice
from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Weights, size_in_bytes
from keras_models.experts import routing
from keras_models.experts.routing import CommonExpert
from tff_algos.core.tracing import traced
from tff_algos.methods.ddome import at_sites
from tff_algos.methods.ddome.options import AUTO, CLUSTER, DATASET, DdomeRunOptions
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import PerClient, Sum
from tff_algos.runtime import ClientHandle, registered
from tff_algos.templates.setting import FederatedSetting, Population, sample

_MAX_CLIENTS = 2000  # that a survey asks
MIN_CLIENTS_PER_CLUSTER = 4
_MAX_CLUSTERS = 16
_MIN_SILHOUETTE = 0.2  # phones and watches reach 0.22 to 0.3, and people of one kind up to 0.18
_MAX_UNEXPLAINED = 0.85  # times the error of a single cluster
_TOLERANCE = 1.1  # times the error of the best number of clusters
_STARTS, _MAX_STEPS = 30, 30
_EMBEDDING_AXES, _MIX_AXES = 30, 16
_RIDGE = 0.02


class ClientSummary(NamedTuple):
    embedding: np.ndarray  # the mean over the client's rows
    label_counts: np.ndarray  # in a task without classes, all rows count as one label


class Moments(NamedTuple):
    """Sums over rows, of the common expert's features before they are standardised."""

    rows: int
    sums: np.ndarray
    products: np.ndarray  # [width, width], or only its diagonal

    @property
    def scatter(self) -> np.ndarray:
        """The products around the mean, [width, width]. Those that are unknown are 0."""
        if self.products.ndim == 1:
            return np.diag(np.maximum(self.products - self.sums**2 / self.rows, 0))
        return self.products - np.outer(self.sums, self.sums) / self.rows


class Kind(NamedTuple):
    """Similar clients, by their numbers, and those of them that are tied to their expert."""

    clients: list[int]
    anchors: list[int]


class Survey:
    """Queries a sample of the training clients, and counts the bytes that this takes."""

    def __init__(self, options: DdomeRunOptions, setting: FederatedSetting) -> None:
        self.options, self.setting = options, setting
        # Other sites stay out of its sums too, since the summaries could be subtracted from those.
        asked = seen_alone(setting.population, setting.hides_clients) or [*setting.population.ids]
        self.clients = sample(setting.random(0), asked, _MAX_CLIENTS)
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
        if not rows:
            raise InputError(
                "The clients hold too few people to standardise the common expert's embeddings. "
                "Give the server rows of its own, with --server_data FILE."
            )
        common = standardized(self.embedder.get_weights(), rows, sums / rows, squares / rows)
        if self.setting.population.at_sites:
            common.scale[at_sites.units_told(self.embedder) :] = at_sites.IGNORED
        return common

    @functools.cached_property
    def summaries(self) -> dict[int, ClientSummary]:
        """The summary of each client that answers. The server sees every one."""
        query = build_summary(self.embedder, self.expert.rows_spec, self.expert.classes)
        (weights, mean, scale), summaries = self.common, {}
        results = query(weights, handles(self.clients))["summary"]
        for number, summary in zip(self.clients, results, strict=True):
            if summary is not None:
                summaries[number] = summary._replace(embedding=(summary.embedding - mean) / scale)
                self.count(1, weights, summary)
        return summaries

    def find_kinds(self, count: int | None) -> list[Kind]:
        """Returns the kinds of client as `--anchors` asks. `count` is the number of clusters."""
        source, population = self.options.anchors, self.setting.population
        if self.uses_dataset_anchors:
            ties = [[number] for number in population.anchors]
            if count and needs_ties(population, self.setting.training.aggregation.options):
                ties = at_sites.require_ties(population, count, self.setting.hides_clients)
            return [Kind(numbers, numbers) for numbers in ties]
        if source in (AUTO, CLUSTER):
            return self.clusters(count)
        return [Kind(numbers, numbers) for numbers in anchors_by_name(source, population.ids)]

    @property
    def uses_dataset_anchors(self) -> bool:
        """With `auto`, they are used if clients must stay hidden, or if each domain has one."""
        options, population = self.options, self.setting.population
        if options.anchors != AUTO:
            return options.anchors == DATASET
        has_domains = population.domains and population.anchors and not options.experts
        return bool(self.setting.hides_clients or has_domains)

    def clusters(self, count: int | None) -> list[Kind]:
        """Clusters the clients that give a summary. Each of them may train an expert alone."""
        may_be_asked = seen_alone(self.setting.population, self.setting.hides_clients)
        if (answers := len(self.summaries) if may_be_asked else 0) < (count or 1):
            if not count:
                return []
            raise InputError(
                f"{answers} clients gave their mean embedding, which is too few for {count} "
                "clusters. Ask for fewer experts, or name the --anchors."
            )
        max_anchors, seed = self.options.anchors_per_expert, self.setting.training.seed
        return cluster_clients(self.summaries, count, max_anchors, seed)

    def moments(
        self,
        kinds: Sequence[Sequence[int]],
        embedders: Sequence[Network] = (),
        *,
        diagonal: bool = False,
    ) -> list[Moments]:
        """Returns the moments of each list of clients in `kinds`.

        The features are the common expert's, or else those of all `embedders` side by side.
        Real sites give only the `diagonal`: their rows could be solved from all the products.
        """
        embedders = [*embedders] or [self.embedder]
        weights = [embedder.get_weights() for embedder in embedders]
        query = build_moments(embedders, self.expert.rows_spec, diagonal)
        moments = [query(weights, handles(clients))["moments"] for clients in kinds]
        self.count(sum(map(len, kinds)), weights, moments[0])
        return moments

    def count(self, clients: int, sent: Any, answer: Any) -> None:
        """Adds a query to `traffic`, in which each of `clients` got `sent` and gave `answer`."""
        self.traffic["bytes_down"] += clients * size_in_bytes(sent)
        self.traffic["bytes_up"] += clients * size_in_bytes(answer)


def seen_alone(population: Population, hides: bool) -> list[int]:
    """Lists the clients that may be asked for their own mean embedding and label counts.

    A mean of hidden units says as much about its rows as an update, and needs as many people.
    """
    return [] if hides else [n for n in population.ids if population.may_train([n], hides=False)]


def needs_ties(population: Population, aggregation: AggregationOptions) -> bool:
    """Says whether an expert's update may be withheld. A private one is part of one noisy sum."""
    return population.at_sites and not aggregation.private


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
def build_moments(embedders: list[Network], rows_spec: Any, diagonal: bool) -> tff.Computation:
    """`([Weights]@SERVER, {<x, y>}@CLIENTS -> <moments=Moments@SERVER>)`"""

    @traced([embedder.weight_spec for embedder in embedders], rows_spec)
    def add_up(weights: list[Weights], rows: Tensors) -> dict[str, Any]:
        x = features_of(embedders, weights, rows[0])
        usage = {"usage": tf.not_equal(x, 0)} if diagonal else {}
        return {"moments": moments_of(x, diagonal=diagonal), **usage}

    screen = functools.partial(at_sites.screen_moments, at_sites.units_told(embedders[0]))
    upload = Sum(screen=screen) if diagonal else Sum(leaves_site=False)
    return build_query(add_up, {"moments": upload})


def features_of(embedders: Sequence[Network], weights: Sequence[Weights], x: Any) -> tf.Tensor:
    """Returns the embedders' features side by side."""
    pairs = zip(embedders, weights, strict=True)
    features = [embedder.infer(held, x, "features") for embedder, held in pairs]
    return tf.cast(tf.concat(features, axis=1), tf.float64)


def moments_of(x: tf.Tensor, *, diagonal: bool) -> Moments:
    products = tf.reduce_sum(x**2, 0) if diagonal else tf.matmul(x, x, transpose_a=True)
    return Moments(tf.shape(x)[0], tf.reduce_sum(x, 0), products)


@registered
def build_summary(embedder: Network, rows_spec: Any, classes: int) -> tff.Computation:
    """`(Weights@SERVER, {<x, y>}@CLIENTS -> <summary={ClientSummary}@CLIENTS>)`

    Its embeddings are not yet standardised.
    """

    @traced(embedder.weight_spec, rows_spec)
    def summarize(weights: Weights, rows: Tensors) -> dict[str, Any]:
        x, y = rows
        labels = tf.one_hot(y, classes) if y.shape.rank == 1 else tf.ones([tf.shape(y)[0], 1])
        features = embedder.infer(weights, x, "features")
        summary = ClientSummary(tf.reduce_mean(features, 0), tf.reduce_sum(labels, 0))
        return {"summary": summary, "usage": tf.not_equal(features, 0)}

    screen = functools.partial(at_sites.screen_summary, at_sites.units_told(embedder))
    return build_query(summarize, {"summary": PerClient(screen=screen)})


def anchors_by_name(names: Sequence[str], ids: Mapping[int, str]) -> list[list[int]]:
    """Returns the numbers of each expert's anchors, given the entries of `--anchors`."""
    numbers = {name: number for number, name in ids.items()}

    def number_of(name: str) -> int:
        return numbers[check_choice("training client in --anchors:", name.strip(), numbers)]

    anchors = [[*map(number_of, [name] if name in numbers else name.split("+"))] for name in names]
    if len(set().union(*anchors)) < sum(map(len, anchors)):
        raise InputError("--anchors names a client twice. An anchor is tied to one expert.")
    return anchors


def cluster_clients(
    summaries: Mapping[int, ClientSummary], count: int | None, max_anchors: int, seed: int
) -> list[Kind]:
    """Sorts the clients into `count` kinds, or by default into as many as are distinct.

    An embedding mostly reveals the class, so plain clustering would group clients by their labels,
    and routing gains nothing from that. Here a cluster is a linear regression from a client's label
    mix to its mean embedding, and each client joins the cluster that predicts it best. This mixture
    of regressions finds kinds of client that see the same labels differently.
    """
    numbers = np.array([*summaries])
    embeddings, labels = (np.array(rows, float) for rows in zip(*summaries.values(), strict=True))
    mixes = labels / labels.sum(axis=1, keepdims=True)
    count = count or _count_clusters(embeddings, mixes, seed)
    clusters, errors = _find_clusters(embeddings, mixes, count, seed, _STARTS)
    kinds = []
    for cluster in range(count):
        members = np.flatnonzero(clusters == cluster)
        # A member is typical if its cluster explains it much better than any other does.
        others = np.delete(errors[members], cluster, axis=1).min(axis=1, initial=1e30)
        ranked = members[np.argsort(errors[members, cluster] / (others + 1e-12), kind="stable")]
        # Candidates are the most typical two thirds, and the most typical holder of each label.
        holders = (labels[ranked] > 0).argmax(axis=0) if len(ranked) else []
        typical = np.union1d(np.arange((2 * len(ranked) + 2) // 3), holders).astype(int)
        anchors = _covering(ranked[typical], labels, max_anchors)
        kinds.append(Kind(numbers[members].tolist(), numbers[anchors].tolist()))
    return kinds


def _covering(candidates: np.ndarray, labels: np.ndarray, max_anchors: int) -> list[int]:
    """Greedily picks anchors that cover the labels evenly."""
    chosen: list[int] = []
    for _ in range(min(max_anchors, len(candidates))):
        remaining = [int(candidate) for candidate in candidates if candidate not in chosen]
        held = labels[chosen].sum(axis=0) + labels[remaining]
        chosen.append(remaining[int(np.log1p(held).sum(axis=1).argmax())])
    return chosen


def _count_clusters(embeddings: np.ndarray, mixes: np.ndarray, seed: int) -> int:
    """Returns the fewest distinct clusters that explain the clients nearly as well as any do."""
    error_by_count, distinct = {}, len(np.unique(embeddings, axis=0))
    for count in range(2, min(_MAX_CLUSTERS, len(mixes) // MIN_CLIENTS_PER_CLUSTER, distinct) + 1):
        clusters, errors = _find_clusters(embeddings, mixes, count, seed, _STARTS // 3)
        is_member = clusters[:, None] == np.arange(count)
        inside = np.sqrt(errors[is_member])
        outside = np.sqrt(np.where(is_member, np.inf, errors).min(axis=1))
        silhouette = np.mean((outside - inside) / np.maximum(inside, outside).clip(1e-12))
        if silhouette > _MIN_SILHOUETTE and is_member.sum(axis=0).min() > 1:
            error_by_count[count] = np.mean(inside**2)
    single = _find_clusters(embeddings, mixes, 1, seed, 1)[1].mean()
    limit = min(_MAX_UNEXPLAINED * single, _TOLERANCE * min(error_by_count.values(), default=0))
    return min((count for count, error in error_by_count.items() if error <= limit), default=1)


def _find_clusters(
    embeddings: np.ndarray, mixes: np.ndarray, count: int, seed: int, starts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each client's cluster, and its error under every cluster, [clients, count]."""
    axes, sizes, _ = np.linalg.svd(mixes, full_matrices=False)
    inputs = np.column_stack([(axes * sizes)[:, :_MIX_AXES], np.ones(len(mixes))])
    # The points are the residuals of one regression for all, with their strongest axes damped.
    residuals = embeddings - inputs @ (_ridge_inverse(inputs) @ (inputs.T @ embeddings))
    axes, sizes, _ = np.linalg.svd(residuals, full_matrices=False)
    points = (axes * np.sqrt(sizes))[:, :_EMBEDDING_AXES]
    random = np.random.RandomState(seed)

    def from_new_start() -> tuple[np.ndarray, np.ndarray]:
        clusters = KMeans(count, n_init=1, random_state=random).fit(points).labels_
        for _ in range(_MAX_STEPS):
            errors = np.column_stack([_errors(points, inputs, clusters == c) for c in range(count)])
            moved = errors.argmin(axis=1)
            if (moved == clusters).all() or len(set(moved)) < count:
                break
            clusters = moved
        return clusters, errors

    results = (from_new_start() for _ in range(starts if count > 1 else 1))
    return min(results, key=lambda result: result[1].min(axis=1).sum())


def _errors(points: np.ndarray, inputs: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Returns each client's squared error under a regression fitted to the cluster.

    A member's error is the leave-one-out error, so that it has no advantage over the others.
    """
    projection = inputs @ _ridge_inverse(inputs[members])
    squares = ((points - projection @ (inputs[members].T @ points[members])) ** 2).sum(axis=1)
    leverage = (projection * inputs).sum(axis=1) * members
    return squares / (1 - leverage) ** 2


def _ridge_inverse(inputs: np.ndarray) -> np.ndarray:
    return np.linalg.inv(inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]))
