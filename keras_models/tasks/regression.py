"""Regression: each row has one or several numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from keras_models.base.errors import InputError
from keras_models.base.lazy import keras, np, tf
from keras_models.tasks.base import Metric, MetricState, Prediction, Task, Withheld, mean_of_known
from keras_models.tasks.classification import MANY_VALUES
from keras_models.tasks.losses import (
    LossFn,
    keras_name,
    mean_by_row,
    sum_by_column,
    without_missing,
)
from keras_models.tasks.targets import Labels, Targets, column_means

_LIMIT_IN_SCALES = 2  # the trivial predictor's RMSE is about one scale
_WILD = 20  # a target is named if it lies this many times the others' range beyond them


class Regression(Task):
    """The head gives standardised targets, so that one learning rate suits every unit. Targets,
    predictions and metrics are in the user's units: `mean + scale · logits`."""

    kind = "regression"
    metrics: ClassVar = {
        "rmse": Metric("RMSE", False, "target"),
        "mae": Metric("MAE", False, "target"),
        "r2": Metric("R²", True, ""),
    }
    trivial_title = "RMSE, always the mean"
    outputs_title = "Regression targets"

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(outputs, settings)
        self.mean = np.array(self.settings.get("mean", [0] * outputs), np.float32)
        self.scale = np.float32(self.settings.get("scale", [1] * outputs))
        self.score_limit = _LIMIT_IN_SCALES * float(np.mean(self.scale))

    @classmethod
    def detect(cls, labels: Labels) -> list[str] | None:
        """Claims several columns that are not flags, or one with many numbers and fractions."""
        if labels.columns:
            note = "The labels are not all 0 or 1, so the task is regression."
            return None if labels.are_flags() else [note]
        if labels.declares_classes or (numbers := labels.distinct_numbers()) is None:
            return None
        are_many = len(numbers) > min(MANY_VALUES, labels.rows / 2)
        if not (are_many and np.count_nonzero(numbers % 1) > len(numbers) / 4):
            return None
        return [
            f"{labels.label!r} has {len(numbers):,} different numbers, with fractions, so the task "
            "is regression. If they are classes, pass --task classification."
        ]

    @classmethod
    def check_targets(cls, targets: Targets, labels: Labels) -> list[str]:
        """Also names a value far out, such as 99999 for missing, which would dominate the loss."""
        notes, wild = super().check_targets(targets, labels), []
        for name, values in zip(targets.names, targets.values.T.astype(float), strict=True):
            low = np.nanquantile(values, 0.02, method="higher")
            high = np.nanquantile(values, 0.98, method="lower")
            beyond = np.maximum(low - values, values - high)
            row = int(np.nanargmax(beyond))
            if beyond[row] > _WILD * (high - low) > 0:
                message = (
                    f"{values[row]:g} in {name!r} is far from the other targets, which mostly run "
                    f"from {low:g} to {high:g}. Mend it if it is a mistake."
                )
                wild.append(f"Warning: {labels.locate(row, message)}")
        return notes + wild[:5]

    @classmethod
    def fit(cls, names: list[str], values: np.ndarray) -> dict[str, Any]:
        """Adds each target's mean and standard deviation, which is 1 if it never varies."""
        mean = column_means(values)
        scale = np.sqrt(column_means((values - mean) ** 2))
        scale[scale <= 1e-12 * np.abs(mean)] = 1
        return {**super().fit(names, values), "mean": mean.tolist(), "scale": scale.tolist()}

    def training_defaults(
        self, options: Mapping[str, Any], *, pretrained: bool, sgd_rate: float | None
    ) -> dict[str, Any]:
        """A squared error's gradient has no bound, so SGD can diverge on correlated features."""
        return {} if sgd_rate is None else {"gradient_clip": 1.0}

    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        standard, logits = without_missing((targets - self.mean) / self.scale, logits, 0.0)
        return mean_by_row(tf.square(logits - standard), targets)

    def custom_loss(self, function: LossFn, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Calls `function` in the user's units, and divides by its value for an error of one
        scale. That keeps its minimum, and makes its gradient the same size in every unit."""
        name = keras_name(function)
        if name and any(word in name for word in ("entropy", "hinge", "cosine", "divergence")):
            raise InputError(f"The loss {name} is not for regression. Try mse, mae or huber.")

        def call(y: tf.Tensor, prediction: tf.Tensor) -> tf.Tensor:
            # Keras's losses average over the last axis, and each target needs a value of its own.
            return (
                function(y[..., None], prediction[..., None]) if name else function(y, prediction)
            )

        prediction = self.predict(logits)["prediction"]
        losses = call(*without_missing(targets, prediction, tf.stop_gradient(prediction)))
        if "scale" in self.settings:
            centre = tf.constant(self.mean[None])
            above, below = (centre + sign * self.scale for sign in (1, -1))
            rises = tf.stack([call(y, centre) - call(y, y) for y in (above, below)])
            unit = tf.reduce_max(tf.where(tf.math.is_finite(rises), rises, 0.0), axis=0)
            losses /= tf.where(unit > 0, unit, 1.0)
        return mean_by_row(losses, targets)

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"prediction": logits * self.scale + self.mean}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        return self.predict(tf.zeros_like(targets))

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        exact = tf.cast(targets, tf.float64)
        errors, centred = tf.cast(prediction["prediction"], tf.float64) - exact, exact - self.mean
        sums = {
            "known": tf.ones_like(exact),
            "squared_error": tf.square(errors),
            "absolute_error": tf.abs(errors),
            "centred": centred,
            "centred_squared": tf.square(centred),
        }
        sums = {name: sum_by_column(values, targets) for name, values in sums.items()}
        return {"examples": tf.shape(targets)[0], **sums}

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        """Each metric is the mean over the targets. R² is undefined where a target is constant."""
        known, squares = tf.convert_to_tensor(state["known"]), state["centred_squared"]
        variation = squares - tf.square(state["centred"]) / known
        variation = tf.where(variation > 1e-12 * squares, variation, np.float64("nan"))
        vectors = {
            "rmse": tf.sqrt(state["squared_error"] / known),
            "mae": state["absolute_error"] / known,
            "r2": 1 - state["squared_error"] / variation,
        }
        by_target = {f"{name}_by_target": vector for name, vector in vectors.items()}
        means = {name: mean_of_known(vector) for name, vector in vectors.items()}
        return means | by_target if self.outputs > 1 else means

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        """A state has a sum for each target, so the other targets can still be scored."""
        withheld = super().withheld(targets, people)
        return withheld if withheld.outputs.all() else Withheld(withheld.outputs)

    def output_layer(self, layers: Any) -> keras.layers.Layer:
        return layers.Rescaling(self.scale.tolist(), self.mean.tolist(), name="in_target_units")

    def describe_targets(self) -> dict[str, list[str]]:
        pairs = zip(self.settings["mean"], self.settings["scale"], strict=True)
        moments = [f"{mean:.4g} ± {scale:.4g}" for mean, scale in pairs]
        return {"Mean and standard deviation in training": moments}
