"""The predictor that adapts another one to each client."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_models.adaptation import profiles
from keras_models.adaptation.calibration import AT_USUAL_MIX
from keras_models.adaptation.profiles import Adaptation, Profile, Rows, Strengths
from keras_models.adaptation.statistics import compress
from keras_models.core.structures import specs_of
from keras_models.predictors.base import (
    TOGETHER,
    Forward,
    Parameters,
    Prediction,
    Predictor,
    with_fixed,
)


class Adapted(Predictor):
    """Wraps a classifier's predictor. Its fixed parameters also hold an `adaptation`.

    That is fitted after training, unless `strengths` are given, which then always apply.
    """

    def __init__(self, base: Predictor, strengths: Strengths | None = None) -> None:
        super().__init__(base.network, adapt=True)
        self.base, self.experts, self.top_k = base, base.experts, base.top_k
        self.state_spec, self.optional_fixed = base.state_spec, base.optional_fixed
        self.has_client_models = base.has_client_models
        self.needs_fitting = strengths is None
        self.unfitted = Adaptation.without_statistics(
            self.network.classes, self.network.width, strengths or Strengths()
        )
        self.parameter_spec = with_fixed(base.parameter_spec, adaptation=specs_of(self.unfitted))

    @property
    def unadapted(self) -> Predictor:
        return self.base

    @property
    def stored_spec(self) -> Parameters:
        return self.base.stored_spec

    def complete(self, stored: Parameters) -> Parameters:
        return with_fixed(self.base.complete(stored), adaptation=self.unfitted)

    def check_clients(self, ids: Sequence[str]) -> None:
        self.base.check_clients(ids)

    def client_state(self, stored: Parameters, number: int, id: str, saved: Any) -> Any:
        return self.base.client_state(stored, number, id, saved)

    def for_client(self, parameters: Parameters, state: Any) -> Parameters:
        return self.base.for_client(parameters, state)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Applies only the temperature, since one row tells nothing about its client."""
        forward = self.base.forward(parameters, x)
        logits = self.base.population_logits(parameters, forward.logits)
        return self._finish(forward, logits / parameters.fixed["adaptation"].strengths.temperature)

    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        forward = self.base.forward(parameters, x, TOGETHER)
        rows, adaptation = self._rows(parameters, forward), parameters.fixed["adaptation"]
        return self._adapted(forward, adaptation, rows, profiles.estimate_profile(adaptation, rows))

    def with_label_mix(self, parameters: Parameters, x: tf.Tensor, mix: tf.Tensor) -> Prediction:
        """Predicts as `zero_shot` does, for a client that states its label mix."""
        forward = self.base.forward(parameters, x, TOGETHER)
        rows, adaptation = self._rows(parameters, forward), parameters.fixed["adaptation"]
        logits = profiles.logits_for_stated_mix(adaptation, rows, mix / tf.reduce_sum(mix))
        return self._finish(forward, logits) | self._at_usual_mix(
            adaptation, rows, profiles.estimate_profile(adaptation, rows)
        )

    def profile(self, parameters: Parameters, x: tf.Tensor) -> tuple[Profile, dict[str, tf.Tensor]]:
        """Returns one client's profile and, if the model is routed, its `experts` and `scores`."""
        forward = self.base.forward(parameters, x, TOGETHER)
        rows = self._rows(parameters, forward)
        return profiles.estimate_profile(parameters.fixed["adaptation"], rows), forward.route

    def apply(self, parameters: Parameters, forward: Forward, profile: Profile) -> Prediction:
        """Adapts the outputs of the wrapped predictor to a profile."""
        rows = self._rows(parameters, forward)
        return self._adapted(forward, parameters.fixed["adaptation"], rows, profile)

    def logits_and_features(
        self, parameters: Parameters, x: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the logits and the compressed features of one client's rows, for fitting."""
        forward = self.base.forward(parameters, x, TOGETHER)
        return self.base.population_logits(parameters, forward.logits), compress(forward.features)

    def _rows(self, parameters: Parameters, forward: Forward) -> Rows:
        variation = parameters.fixed["adaptation"].variation
        return Rows(
            self.base.population_logits(parameters, forward.logits),
            variation.coordinates(compress(forward.features)),
            tf.convert_to_tensor(parameters.fixed["label_mix"]),
        )

    def _adapted(
        self, forward: Forward, adaptation: Adaptation, rows: Rows, profile: Profile
    ) -> Prediction:
        logits = profiles.adapted_logits(adaptation.strengths, rows, profile)
        return self._finish(forward, logits) | self._at_usual_mix(adaptation, rows, profile)

    def _at_usual_mix(self, adaptation: Adaptation, rows: Rows, profile: Profile) -> Prediction:
        """Adds what a threshold on two classes needs to find the same share at every client."""
        if self.network.classes != 2:
            return {}
        usual = profile._replace(label_mix=rows.population_mix)
        logits = profiles.adapted_logits(adaptation.strengths, rows, usual)
        return {AT_USUAL_MIX: tf.nn.softmax(logits)}

    def _finish(self, forward: Forward, logits: tf.Tensor) -> Prediction:
        return {**self.task.predict(logits), **forward.outputs}
