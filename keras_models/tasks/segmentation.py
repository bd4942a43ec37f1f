"""Segmentation: each pixel of an image has one class. The first class is the background."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from keras_models.base.errors import InputError
from keras_models.base.lazy import keras, np, tf
from keras_models.base.screening import are_few, people_behind
from keras_models.tasks.base import (
    Columns,
    Metric,
    MetricState,
    NewAxes,
    Prediction,
    Sample,
    Withheld,
    columns_by_name,
    mean_of_known,
)
from keras_models.tasks.classification import SoftmaxTask
from keras_models.tasks.losses import LossFn, keras_name, takes_logits
from keras_models.tasks.targets import Labels, Targets, classes_held

_MAX_LOGITS = 2**20  # that are measured at once
# An image is thousands of targets, so small batches are enough. In a whole epoch, a model would
# fit its client's scanner so well that the clients' mean suits none.
_DEFAULTS = {"batch_size": 4, "steps_per_epoch": 4, "local_epochs": 1, "pretrain_steps": 100}
_DISTILLING = {"distill_epochs": 1, "distill_batch_size": 8}


class Segmentation(SoftmaxTask):
    """Logits are [images, height, width, classes]. A target is a class's index, or -1 if the pixel
    is not labelled."""

    kind = "segmentation"
    metrics: ClassVar = {"dice": Metric("Dice"), "iou": Metric("IoU")}
    has_masks = True
    outputs_may_differ = True
    predicts_whole_rows = False
    default_scheme = "iid"
    default_model = "unet"
    headings = ("mask", "share_.*")
    reserves_headings = False
    guess_name = "Marking every pixel"
    trivial_title = "Dice, every pixel marked"
    outputs_title = "Classes of pixels"
    strata_title = "rarest class in the image"
    withheld_note = "At {sites}, a class has fewer than five people, so the figures leave it out."
    sample_rows = 6

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(outputs, settings)
        self.positions = tuple(self.settings.get("size", (1, 1)))
        self.rows_at_once = max(_MAX_LOGITS // (math.prod(self.positions) * outputs), 1)

    @classmethod
    def detect(cls, labels: Labels) -> list[str] | None:
        return ["The labels are masks, so the task is segmentation."] if labels.are_masks else None

    @classmethod
    def read_targets(cls, labels: Labels) -> Targets:
        return labels.as_masks()

    @classmethod
    def check_targets(cls, targets: Targets, labels: Labels) -> list[str]:
        if targets.values[labels.is_main].any(axis=0).sum() < 2 and not labels.at_site:
            raise InputError(
                f"The masks of {labels.input_name} have only one value, so there is nothing to "
                "outline. Give the background 0, and each kind of object a number of its own."
            )
        return [f"The background is {targets.names[0]!r}, which Dice leaves out."]

    @classmethod
    def stratify(cls, targets: Targets) -> tuple[list[str], np.ndarray]:
        is_present = targets.values > 0
        images = is_present.sum(axis=0) + (np.arange(len(targets.names)) == 0)
        return targets.names, np.where(is_present, images, np.inf).argmin(axis=1)

    @classmethod
    def input_settings(cls, feature: Mapping[str, Any]) -> dict[str, Any]:
        return {"size": feature["shape"][:2]}

    @property
    def target_columns(self) -> list[str]:
        return []

    @property
    def target_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, *self.positions], tf.int32)

    def training_defaults(
        self, options: Mapping[str, Any], *, pretrained: bool, sgd_rate: float | None
    ) -> dict[str, Any]:
        return _DEFAULTS | _DISTILLING | ({} if sgd_rate is None else {"gradient_clip": 1.0})

    def check_options(self, options: Mapping[str, Any]) -> None:
        super().check_options(options)
        if options.get("encoder"):
            raise InputError("--encoder keeps no pixel's place, which masks need. Leave it out.")
        if moving := {*options.get("augment", ())} - {"mask"}:
            raise InputError(
                f"--augment {min(moving)} would move an image away from its mask. Leave it out."
            )

    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Adds one less each image's soft Dice to its cross-entropy, so small objects count."""
        truth, logs = tf.one_hot(targets, self.outputs), tf.nn.log_softmax(logits)
        known = tf.cast(targets >= 0, tf.float32)[..., None]
        marked, actual, shared, nats = (
            self._by_image(values)
            for values in (tf.exp(logs) * known, truth, tf.exp(logs) * truth, -logs * truth)
        )
        dice = (2 * shared + 1) / (marked + actual + 1)
        entropy = tf.math.divide_no_nan(tf.reduce_sum(nats, 1), tf.reduce_sum(actual, 1))
        return entropy + 1 - tf.reduce_mean(dice[:, 1:], axis=1)

    def _by_image(self, values: tf.Tensor) -> tf.Tensor:
        """Sums over the pixels, a row of them at a time, since a short last axis is slow."""
        height, width = self.positions
        columns = tf.reduce_sum(tf.reshape(values, [-1, height, width * self.outputs]), axis=1)
        return tf.reduce_sum(tf.reshape(columns, [-1, width, self.outputs]), axis=1)

    def custom_loss(self, function: LossFn, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Calls Keras's losses as for classes. A loss for each pixel is averaged over an image."""
        known, given = tf.cast(targets >= 0, tf.float32), targets
        if name := keras_name(function):
            one_hot = tf.one_hot(targets, self.outputs)
            given = tf.maximum(targets, 0) if "sparse" in name else one_hot
            logits = logits if takes_logits(function) else keras.activations.softmax(logits)
        if (losses := function(given, logits)).shape.rank < 3:
            return losses
        return tf.math.divide_no_nan(*(tf.reduce_sum(v, [1, 2]) for v in (losses * known, known)))

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"probabilities": tf.nn.softmax(logits)}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        """Marks every pixel as the first kind of object, since all background would score 0."""
        return {"mask": tf.ones_like(targets)}

    def export_outputs(self, prediction: Prediction, names: tf.Tensor) -> Prediction:
        return {**prediction, "mask": _mask_of(prediction)}

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        """Counts no background, whose size would give that of a class which a site withholds."""
        marked = tf.where(targets >= 0, _mask_of(prediction), -1)

        def pixels(mask: tf.Tensor) -> tf.Tensor:
            by_image = self._by_image(tf.one_hot(tf.where(mask > 0, mask, -1), self.outputs))
            return tf.reduce_sum(tf.cast(by_image, tf.float64), axis=0)

        return {
            "examples": tf.shape(targets)[0],
            "shared": pixels(tf.where(tf.equal(marked, targets), targets, -1)),
            "mentions": pixels(marked) + pixels(targets),
        }

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        """Pools the pixels of all images, and averages over the classes present or marked."""
        shared, mentions = (tf.convert_to_tensor(state[name]) for name in ("shared", "mentions"))
        dice = 2 * shared / mentions
        means = {"dice": mean_of_known(dice), "iou": mean_of_known(shared / (mentions - shared))}
        return means | {"dice_by_class": dice} if self.outputs > 2 else means

    def by_prediction(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *tf.unstack(tf.shape(values))[3:]])

    def by_row(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.reduce_mean(values, axis=1), axis=1)

    def rows_by_output(self, targets: np.ndarray) -> np.ndarray:
        return classes_held(targets, self.outputs)

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        rare = are_few(people_behind(self.rows_by_output(targets), people))
        return Withheld(rare, [*self.metrics] if rare[1:].all() else ())

    def measure_export(
        self, targets: tf.Tensor, output: Prediction, offered: Sequence[str]
    ) -> MetricState:
        places = [self.names.index(name) if name in self.names else -1 for name in offered]
        return self.measure(targets, {"mask": tf.gather(places, output["mask"])})

    def prediction_columns(self, output: Columns) -> Columns:
        """Each class but the background also has its share of the pixels."""
        masks = output["mask"]
        shares = np.stack([(masks == n).mean(axis=(1, 2)) for n in range(1, self.outputs)], axis=1)
        return {"mask": self._values[masks], **columns_by_name("share", shares, self.names[1:])}

    def prediction_notes(self) -> list[str]:
        legend = (
            f"{value} is {name}" for value, name in zip(self._values, self.names, strict=True)
        )
        return (
            [] if all(map(str.isdecimal, self.names)) else [f"In the masks, {', '.join(legend)}."]
        )

    @property
    def _values(self) -> np.ndarray:
        """Each class's value in a written mask: its name if all are numbers, or else its place."""
        are_values = all(name.isdecimal() for name in self.names)
        return np.array(self.names if are_values else range(self.outputs)).astype(np.uint8)

    def describe_prediction(self, label: str, names: str) -> str:
        return f"one of these classes for each pixel: {names}"

    def pictures(
        self, scores: Mapping[str, Any], sample: Sample | None, new_axes: NewAxes
    ) -> Iterator[tuple[Any, str]]:
        if not sample:
            return
        for row, client in enumerate(sample.clients):
            image = np.nan_to_num(next(iter(sample.inputs.values()))[row].astype(np.float32))
            image = image if image.shape[-1] == 3 else image[..., 0]
            image = (image - image.min()) / (np.ptp(image) or 1)
            masks = sample.targets[row], sample.prediction["probabilities"][row].argmax(axis=-1)
            panels = new_axes(client, 1.9, 3)
            for axes, title in zip(panels, ("image", "true mask", "predicted"), strict=True):
                axes.imshow(image, cmap="gray", interpolation="none")
                axes.set_title(title, loc="center", size=8)
                axes.set_axis_off()
            for axes, mask in zip(panels[1:], masks, strict=True):
                colours = np.ma.masked_where(mask < 1, mask % 10)
                axes.imshow(colours, "tab10", vmin=-0.5, vmax=9.5, alpha=0.7, interpolation="none")
            yield panels[0], f"An image {sample.where}. Whoever gets this page sees it."


def _mask_of(prediction: Prediction) -> tf.Tensor:
    if "mask" in prediction:
        return prediction["mask"]
    return tf.argmax(prediction["probabilities"], axis=-1, output_type=tf.int32)
