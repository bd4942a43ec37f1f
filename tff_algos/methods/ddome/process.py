"""DDOME's process, whose clients carry their embeddings, and `build_ddome` for scripts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.adaptation.profiles import Strengths
from keras_models.base.errors import InputError
from keras_models.core.network import ModelFn, Network
from keras_models.experts import routing
from keras_models.experts.routing import CommonExpert, Mixture, Routing, build_router
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from keras_models.predictors.routed import RoutedExperts
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.aggregators.top_k import SumFactory
from tff_algos.client.context import RoundConfig
from tff_algos.client.step import Optimizer
from tff_algos.core.types import Client
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.methods.ddome.round import DdomeRound
from tff_algos.options.local import LocalOptions
from tff_algos.rounds.process import Process, RoundProcess


class DdomeProcess(RoundProcess):
    """Its model is `Mixture(gate, experts, trunk)`. A lone expert needs no `common` expert."""

    def __init__(
        self, round: DdomeRound, training: RoundConfig, common: CommonExpert | None
    ) -> None:
        super().__init__(round, training)
        self.predictor = predictor = round.predictor
        self.common = tf.nest.map_structure(tf.constant, common or ())
        self._embed = tf.function(predictor.embed, autograph=False).get_concrete_function(
            predictor.parameter_spec.fixed["common"], self.network.input_spec
        )

    def client(self, data: Any, *, id: int | str, anchor: int | None = None) -> Client:
        """Makes a cohort member, and computes its embeddings. Make each once, and keep it.

        Args:
            data: Arrays `(x, y)`, or a `tf.data.Dataset` of such pairs or of `{"x", "y"}`.
            id: The client's shuffles and dropout derive from it.
            anchor: The expert that this client is tied to, if it is an anchor.

        Returns:
            A dict with the client's `id`, `x`, `y`, `embedding` and `anchor`.
        """
        last = self.predictor.experts - 1
        if anchor is not None and not 0 <= anchor <= last:
            raise InputError(f"anchor must be an expert's index, 0 to {last}, not {anchor}.")
        client = super().client(data, id=id)
        tie = tf.constant(NOT_AN_ANCHOR if anchor is None else anchor, tf.int32)
        return {**client, "anchor": tie, "embedding": self._embed(self.common, client["x"])}


class DdomeLearningProcess(DdomeProcess, Process):
    """The process that scripts get: a `LearningProcess` that can also predict."""

    def __init__(self, round: DdomeRound, training: RoundConfig, common: CommonExpert) -> None:
        super().__init__(round, training, common)
        routed = self.predictor
        adapts = training.local.adapt and routed.task.has_classes
        self._served = served = Adapted(routed, Strengths(label_mix=1)) if adapts else routed
        self._zero_shot = tf.function(served.zero_shot, autograph=False, reduce_retracing=True)

    def zero_shot(self, state: Any, x: Any, *, label_mix: Any = None) -> dict[str, np.ndarray]:
        """Chooses experts for a new client from its unlabelled rows, and predicts those rows.

        Args:
            state: The server's state.
            x: The client's rows.
            label_mix: With `adapt` or `logit_adjustment`, each class's share among the training
                clients. By default all shares are equal.

        Returns:
            The `probabilities` and the `expert` of each row.
        """
        classes = self.network.classes
        mix = np.float32(np.full(classes, 1 / classes) if label_mix is None else label_mix)
        parameters = Parameters(state.model, {"common": self.common, "label_mix": mix})
        rows = tf.cast(x, self.network.input_spec.dtype)
        prediction = self._zero_shot(self._served.complete(parameters), rows)
        return {name: tensor.numpy() for name, tensor in prediction.items()}


def build_ddome(
    model_fn: ModelFn,
    common_expert: Any,
    server_inputs: Any,
    *,
    options: DdomeOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    sum_factory: SumFactory | None = None,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> DdomeLearningProcess:
    """Builds DDOME as a `LearningProcess`.

    Args:
        model_fn: Returns an expert, and is called once for each. Experts train best if they start
            from the common expert's weights.
        common_expert: Any trained Keras model. The gate reads its output or, if it is a
            classifier, the input of its head.
        server_inputs: Unlabelled rows, [n, ...], on which those embeddings are standardised.
        options: M, K and how the gate trains. By default M is 5 and K is 2.
        local: How clients train their experts.
        seed: Decides the first gate, the shuffles and dropout.
        sum_factory: Sums the updates of gate and experts. Clients then upload M experts, not K.
        server_optimizer: Applies the mean updates. By default they are added as they are.
        strategy: Splits each batch over several devices.
        task: The kind of task, if it is not classification.
        loss: Replaces the task's loss.

    Returns:
        A process with `next: (S@SERVER, {<anchor, embedding[?, w], id, x[?, ...], y[?]>}@CLIENTS ->
        <state=S@SERVER, metrics@SERVER>)`.
    """
    training = RoundConfig(local or LocalOptions(), seed, strategy)
    options = (options or DdomeOptions()).resolved(adjusts=bool(training.local.logit_adjustment))
    model_fn = for_task(model_fn, task, loss)
    experts = [model_fn() for _ in range(options.experts or 1)]
    predictor, model = initial_mixture(experts, common_expert, options, training)
    embedder = predictor.common
    assert embedder
    common = CommonExpert.fit(embedder, tf.cast(server_inputs, embedder.input_spec.dtype))
    round = DdomeRound(predictor, model, options, server_optimizer, sum_factory)
    return DdomeLearningProcess(round, training, common)


def initial_mixture(
    experts: Sequence[Any],
    common_expert: Any,
    options: DdomeOptions,
    training: RoundConfig,
    architectures: int = 1,
) -> tuple[RoutedExperts, Mixture]:
    """Returns the predictor and its first weights, from a Keras model for each expert.

    `architectures` is the number of different architectures, which the experts take in turn.
    A model that is listed twice is read once.
    """
    networks = {model: Network(model) for model in dict.fromkeys(experts)}
    weights = {model: network.get_weights() for model, network in networks.items()}
    first, *others = (networks[model] for model in experts[:architectures])
    embedder = common_expert and routing.embedder(common_expert, first.classes)
    how, adapt = Routing.of(vars(options)), training.learns_no_label_mix
    predictor = RoutedExperts(first, embedder, how, adapt=adapt, other_networks=others)
    gate = build_router(predictor.embedding_width, how, training.seed).initial_weights
    return predictor, predictor.bank.mixture(gate, [weights[model] for model in experts])
