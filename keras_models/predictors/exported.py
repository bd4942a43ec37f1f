"""The predictor that answers as an export does, for sites that build the model themselves."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_models.adaptation.calibration import calibrated
from keras_models.predictors.base import Parameters, Prediction, Predictor


class Exported(Predictor):
    """Wraps an export's predictor, and applies the export's temperature and threshold.

    It always answers as `zero_shot` does, and its parameters are complete as they are stored.
    """

    def __init__(self, base: Predictor, calibration: Mapping[str, Any]) -> None:
        super().__init__(base.network, base.adapt)
        self.base, self._calibration = base, calibration
        self.parameter_spec, self.experts, self.top_k = (
            base.parameter_spec,
            base.experts,
            base.top_k,
        )

    @property
    def unadapted(self) -> Predictor:
        return self.base.unadapted

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        return calibrated(self.base.zero_shot(parameters, x), self._calibration)

    def zero_shot_in_batches(
        self, parameters: Parameters, x: tf.Tensor
    ) -> Callable[[tf.Tensor], Prediction]:
        return self.base.zero_shot_in_batches(parameters, x)  # text, which has no calibration
