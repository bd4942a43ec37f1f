"""Forecasting: each example is a window of a series, and its targets are the next steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from keras_models.base.errors import InputError
from keras_models.base.lazy import keras, np, tf
from keras_models.base.screening import are_few, people_behind, standing_out
from keras_models.tasks.base import Columns, MetricState, Prediction, Task, Withheld, near_zero
from keras_models.tasks.losses import LossFn
from keras_models.tasks.regression import Regression
from keras_models.tasks.series import Window, level_and_scale
from keras_models.tasks.targets import Labels, Targets

_SEASONAL = "seasonal_"
_LARGEST_DEVIATION = 10.0  # after a nearly flat history, any change is a huge number of scales
_HUBER_DELTA = 0.5
_DEFAULTS = {"rounds": 200}


class Forecast(Task):
    """An output is a step's value, less its window's level, in units of its window's scale.
    `series.Window` describes the targets. Exports and metrics are in the user's unit."""

    kind = "forecast"
    metrics: ClassVar = {
        **Regression.metrics,
        **{
            _SEASONAL + name: metric._replace(
                title=f"{metric.title}, last season", baseline=(name, "Repeating the last season")
            )
            for name, metric in Regression.metrics.items()
        },
    }
    reads_series = True
    allows_empty_label = True
    likeliest_model = "linear"
    headings = ("prediction", "step", "time")
    reserves_headings = False
    guess_name = "Repeating the last value"
    trivial_title = "RMSE, last value"
    outputs_title = "Steps ahead"

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(outputs, settings)
        self._each_value = Regression(1)
        self.score_limit = Regression(outputs, settings).score_limit

    @classmethod
    def read_targets(cls, labels: Labels) -> Targets:
        """Reads the series itself, which `partition` then cuts. An empty cell is a gap."""
        targets = labels.as_numbers(cls.kind)
        if len(targets.names) > 1:
            raise InputError("A forecast is of one column of numbers. Name just one in --label.")
        return targets

    @classmethod
    def check_targets(cls, targets: Targets, labels: Labels) -> list[str]:
        return Regression.check_targets(targets, labels)

    @classmethod
    def fit(cls, names: list[str], values: np.ndarray) -> dict[str, Any]:
        """The `scale` only bounds a private run's scores."""
        return {**super().fit(names, values), "scale": Regression.fit(names, values)["scale"]}

    @classmethod
    def input_settings(cls, feature: Mapping[str, Any]) -> dict[str, Any]:
        return {"history": feature["input"]}

    @property
    def target_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, Window.width(self.outputs)], tf.float32)

    def training_defaults(
        self, options: Mapping[str, Any], *, pretrained: bool, sgd_rate: float | None
    ) -> dict[str, Any]:
        return _DEFAULTS | ({} if sgd_rate is None else {"gradient_clip": 1.0})

    def head(self, initializer: keras.initializers.Initializer) -> keras.layers.Layer:
        return super().head(near_zero(initializer))

    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Huber's loss. With squares, a few windows with a peak would decide the whole model."""
        errors = tf.abs(logits - self._scaled_future(targets))
        squared = tf.minimum(errors, _HUBER_DELTA)
        return tf.reduce_mean(squared * (2 * errors - squared), axis=1)

    def custom_loss(self, function: LossFn, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return function(self._scaled_future(targets), logits)

    def _scaled_future(self, targets: tf.Tensor) -> tf.Tensor:
        window = Window.of(targets, self.outputs)
        scaled = tf.math.divide_no_nan(window.future - window.level, window.scale)
        return tf.clip_by_value(scaled, -_LARGEST_DEVIATION, _LARGEST_DEVIATION)

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"scaled": logits}

    def with_inputs(self, prediction: Prediction, inputs: Mapping[str, tf.Tensor]) -> Prediction:
        level, scale = level_and_scale(inputs[self.settings["history"]])
        others = {name: values for name, values in prediction.items() if name != "scaled"}
        return {"prediction": level + scale * prediction["scaled"], **others}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        last_value = Window.of(targets, self.outputs).last_value
        return {"prediction": tf.tile(last_value, [1, self.outputs])}

    def answers(self, targets: tf.Tensor, prediction: Prediction) -> tuple[tf.Tensor, tf.Tensor]:
        window = Window.of(targets, self.outputs)
        if "prediction" in prediction:
            return window.future, prediction["prediction"]
        return window.future, window.level + window.scale * prediction["scaled"]

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        """Takes the steps of all windows as one column of numbers."""
        future, forecast = self.answers(targets, prediction)
        forecasts = {"": forecast, _SEASONAL: Window.of(targets, self.outputs).last_season}
        state: MetricState = {}
        for prefix, values in forecasts.items():
            column = {"prediction": tf.reshape(values, [-1, 1])}
            sums = self._each_value.measure(tf.reshape(future, [-1, 1]), column)
            state |= {prefix + name: sums[name][0] for name in sums if name != "examples"}
        return {"examples": tf.shape(targets)[0], **state}

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        seasonal = {
            name.removeprefix(_SEASONAL): state[name] for name in state if _SEASONAL in name
        }
        of_season = self._each_value.scores(seasonal).items()
        return self._each_value.scores(state) | {_SEASONAL + name: s for name, s in of_season}

    def rows_by_output(self, targets: np.ndarray) -> np.ndarray:
        return np.ones([len(targets), self.outputs], bool)

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        """No score is by step, so it is a window's mean that may stand out."""
        means = targets[:, : self.outputs].mean(axis=1, keepdims=True)
        is_rare = are_few(people_behind(standing_out(means), people)).any()
        return Withheld(np.full(self.outputs, is_rare), [*self.metrics] if is_rare else ())

    def measure_export(
        self, targets: tf.Tensor, output: Prediction, offered: Sequence[str]
    ) -> MetricState:
        return self.measure(targets, {"prediction": self._aligned(output["prediction"], offered)})

    def prediction_columns(self, output: Columns) -> Columns:
        return {"prediction": output["prediction"]}

    def describe_prediction(self, label: str, names: str) -> str:
        return f"the next {self.outputs} steps of {label}, from its history"
