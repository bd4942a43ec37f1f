"""A model cut down to one device, whose experts and profile are chosen once and for all."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.experts import routing
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Forward, Parameters, Prediction, Predictor, with_fixed
from keras_models.predictors.routed import RoutedExperts


def slim(
    predictor: Predictor, parameters: Parameters, x: tf.Tensor
) -> tuple[Predictor, Parameters]:
    """Cuts a model down for the client whose rows are `x`. On them it equals `zero_shot`."""
    base, cut = predictor.unadapted, parameters
    if isinstance(base, RoutedExperts):
        base, cut = _keep_experts(base, parameters, x)
    if not isinstance(predictor, Adapted):
        return base, cut
    profile, _ = tf.function(predictor.profile, autograph=False)(parameters, x)
    fixed = {name: parameters.fixed[name] for name in ("label_mix", "adaptation")}
    profile = tf.nest.map_structure(np.asarray, profile)
    return _KeptProfile(predictor, base), with_fixed(cut, **fixed, profile=profile)


def _keep_experts(
    whole: RoutedExperts, parameters: Parameters, x: tf.Tensor
) -> tuple[Predictor, Parameters]:
    chosen, _ = tf.function(whole.route, autograph=False)(parameters, x)
    kept, bank = chosen.numpy(), whole.bank
    stacks = bank.stacks(parameters.model.experts)
    experts = [routing.take_experts(stacks[bank.architecture(key)], bank.row(key)) for key in kept]
    model: dict[str, Any] = {"experts": experts, "trunk": parameters.model.trunk}
    fixed = {"label_mix": np.asarray(parameters.fixed["label_mix"]), "experts": kept}
    if len(kept) > 1:  # a lone expert needs no gate, and so no common expert
        model["gate"] = whole.router.cut(parameters.model.gate, kept)
        fixed["common"] = parameters.fixed["common"]
    return _KeptExperts(whole, kept), Parameters(model, fixed)


class _KeptProfile(Predictor):
    def __init__(self, whole: Adapted, base: Predictor) -> None:
        super().__init__(whole.network, whole.adapt)
        self._whole, self._base = whole, base

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        forward = self._base.forward(parameters, x)
        return self._whole.apply(parameters, forward, parameters.fixed["profile"])


class _KeptExperts(Predictor):
    """Runs all K experts on every row, since TFLite's delegates need a graph without branches."""

    def __init__(self, whole: RoutedExperts, kept: np.ndarray) -> None:
        super().__init__(whole.network, whole.adapt)
        self._embed, self._mix, self._count = whole.embed, whole.mix, whole.top_k
        self._run = whole.logits_and_features
        self._networks = [whole.bank.networks[index] for index in whole.bank.architecture(kept)]

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        forward = self.forward(parameters, x)
        return {**self._predict(parameters, forward.logits), **forward.outputs}

    def forward(self, parameters: Parameters, x: tf.Tensor, experts: Any = None) -> Forward:
        model, fixed = parameters
        outputs = [
            self._run(network, routing.on_trunk(model["trunk"], expert), x)
            for network, expert in zip(self._networks, model["experts"], strict=True)
        ]
        stacked = tf.stack(outputs, axis=1)
        if self._count == 1:
            shares = tf.ones_like(stacked[:, :, 0])
        else:
            embeddings = self._embed(fixed["common"], x)
            shares = tf.nn.softmax(routing.dense_layers(model["gate"], embeddings))
        best = tf.argmax(shares, axis=1)
        if not self._mix:
            shares = tf.one_hot(best, self._count)
        logits, features = self._split(tf.reduce_sum(stacked * shares[:, :, None], axis=1))
        return Forward(logits, features, {"expert": tf.gather(fixed["experts"], best)}, {})
