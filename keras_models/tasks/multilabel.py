"""Multi-label classification: each row has any number of the labels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from keras_models.base.errors import InputError
from keras_models.base.lazy import keras, np, tf
from keras_models.base.screening import are_few, people_behind, with_cover
from keras_models.tasks.base import (
    EPSILON,
    RANKED,
    TYPICAL_ROWS,
    Columns,
    Metric,
    MetricState,
    Prediction,
    Withheld,
    auc,
    mean_of_known,
)
from keras_models.tasks.classification import Classification, SoftmaxTask
from keras_models.tasks.losses import (
    LossFn,
    keras_name,
    mean_by_row,
    sum_by_column,
    takes_logits,
    without_missing,
)
from keras_models.tasks.targets import Labels, Targets, column_means, ranks_of

_LABEL_SETS = 20  # the number of strata
_THRESHOLD = 0.5
_MAX_RATE_FACTOR = 16  # the layers before the head get the gradients of all labels


class MultiLabel(SoftmaxTask):
    """Each output is the logit of one label. A target is 1, 0, or NaN where it is not known."""

    kind = "multilabel"
    metrics: ClassVar = {
        "micro_f1": Metric("micro F1"),
        **{name: Classification.metrics[name] for name in ("macro_f1", "auc", "log_loss")},
    }
    allows_empty_label = True
    outputs_may_differ = True
    activation = "sigmoid"
    by_output = ("macro_f1", "auc")
    withheld_note = (
        "At {sites}, fewer than five people have or lack a label. So macro F1 and AUC leave out "
        "those rows, the scores by label leave out that label and one more, and the score of a "
        "constant guess there is an estimate."
    )
    headings = ("label", "probability")
    trivial_title = "micro F1, commonest answers"
    outputs_title = "Labels, any number a row"
    strata_title = "nearest common set of labels"

    @classmethod
    def detect(cls, labels: Labels) -> list[str] | None:
        return ["The labels are 0 or 1, so the task is multilabel."] if labels.are_flags() else None

    @classmethod
    def read_targets(cls, labels: Labels) -> Targets:
        return labels.as_flags(cls.kind)

    @classmethod
    def stratify(cls, targets: Targets) -> tuple[list[str], np.ndarray]:
        """The strata are the commonest sets of labels, and each row counts for the nearest."""
        present = targets.values == 1
        _, first, codes, counts = np.unique(
            ranks_of(present), return_index=True, return_inverse=True, return_counts=True
        )
        sets = present[first].astype(np.float32)
        common = sets[np.argsort(-counts, kind="stable")[:_LABEL_SETS]]
        differences = sets @ (1 - common).T + (1 - sets) @ common.T
        shared = os.path.commonprefix(targets.names)  # noqa: RUF071
        prefix = re.sub(r"[^\W_]*$", "", shared)  # such as label_
        short = np.array([name.removeprefix(prefix) or name for name in targets.names], object)
        names = ["+".join(short[flags == 1]) or "none" for flags in common]
        return names, differences.argmin(axis=1)[codes]

    @classmethod
    def fit(cls, names: list[str], values: np.ndarray) -> dict[str, Any]:
        return {**super().fit(names, values), "frequencies": column_means(values).tolist()}

    def training_defaults(
        self, options: Mapping[str, Any], *, pretrained: bool, sgd_rate: float | None
    ) -> dict[str, Any]:
        """The loss is a mean over the labels, which divides each one's gradient by their number."""
        if sgd_rate is None:
            return {}
        return {"learning_rate": round(sgd_rate * min(self.outputs, _MAX_RATE_FACTOR), 8)}

    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        losses = tf.nn.sigmoid_cross_entropy_with_logits(*without_missing(targets, logits, 0.0))
        return mean_by_row(losses, targets)

    def custom_loss(self, function: LossFn, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        filled, logits = without_missing(targets, logits, 0.0)
        if not (name := keras_name(function)):
            return mean_by_row(function(filled, logits), targets)
        if any(word in name for word in ("categorical", "cosine", "divergence")):
            raise InputError(
                f"The loss {name} is not for several labels. Try binary_focal_crossentropy."
            )
        # Keras's losses average over the last axis, and each label needs a value of its own.
        logits = logits[..., None]
        outputs = logits if takes_logits(function) else keras.activations.sigmoid(logits)
        return mean_by_row(function(filled[..., None], outputs), targets)

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"probabilities": tf.sigmoid(logits)}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        return {"probabilities": tf.zeros_like(targets) + self._frequencies}

    @property
    def _frequencies(self) -> np.ndarray:
        return np.array(self.settings.get("frequencies", [0.5] * self.outputs), np.float32)

    def export_outputs(self, prediction: Prediction, names: tf.Tensor) -> Prediction:
        predicted = tf.cast(prediction["probabilities"] > _THRESHOLD, tf.int32)
        return {**prediction, "predicted": predicted}

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        probabilities = prediction["probabilities"]
        predicted = tf.cast(probabilities > _THRESHOLD, tf.float32)
        of_truth = tf.where(tf.equal(targets, 1), probabilities, 1 - probabilities)
        sums = {
            "known": tf.ones_like(targets),
            "true_positives": targets * predicted,
            "mentions": targets + predicted,
            "log_loss": -tf.math.log(tf.maximum(of_truth, EPSILON)),
        }
        return {
            "examples": tf.shape(targets)[0],
            RANKED: tf.stack([targets, probabilities], axis=2),
            **{name: sum_by_column(values, targets) for name, values in sums.items()},
        }

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        """The AUC is the mean over the labels that have both values."""

        def f1(hits: tf.Tensor, mentions: tf.Tensor, known: tf.Tensor) -> tf.Tensor:
            return tf.where(known > 0, tf.math.divide_no_nan(2 * hits, mentions), np.float64("nan"))

        counts = [state[name] for name in ("true_positives", "mentions", "known")]
        f1_by_label, auc_by_label = f1(*counts), auc(state[RANKED])
        return {
            "micro_f1": f1(*map(tf.reduce_sum, counts)),
            "macro_f1": mean_of_known(f1_by_label),
            "auc": mean_of_known(auc_by_label),
            "log_loss": tf.reduce_sum(state["log_loss"]) / tf.reduce_sum(state["known"]),
            "f1_by_label": f1_by_label,
            "auc_by_label": auc_by_label,
        }

    def summed_apart(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        return (column == answer for column in targets.T for answer in (0, 1))

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        having, lacking = (people_behind(targets == value, people) for value in (1, 0))
        rare = are_few(having) | are_few(lacking)
        if not rare.any():
            return Withheld(rare, are_in_totals=True)
        covered = with_cover(rare, having)
        positives = (targets[:, covered] == 1).any(axis=1, keepdims=True)
        # Micro F1, less the labels that are shown, would stand on these few.
        shows_few = are_few(people_behind(positives, people)).any() or covered.sum() == 1
        return Withheld(covered, [*self.metrics] if shows_few else self.by_output, True)

    def typical_targets(self, label_counts: np.ndarray) -> np.ndarray:
        places = (np.arange(TYPICAL_ROWS) + 0.5) / TYPICAL_ROWS
        return (places[:, None] < self._frequencies).astype(np.float32)

    def soft_targets(self, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        return tf.sigmoid(logits / temperature)

    def divergence(self, soft: tf.Tensor, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        """Takes each label as two classes, and averages over the labels."""
        pairs = tf.stack([logits, tf.zeros_like(logits)], axis=-1)
        soft = tf.clip_by_value(soft, 0, 1)  # a mean of several may be past 1 by rounding
        return super().divergence(tf.stack([soft, 1 - soft], axis=-1), pairs, temperature)

    def average(self, logits: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
        both = super().average(tf.stack([logits, tf.zeros_like(logits)], axis=-1), shares)
        return both[..., 0] - both[..., 1]

    def prediction_columns(self, output: Columns) -> Columns:
        """Joins a row's labels with `|`. `probability` is that of exactly this set of labels."""
        chosen, probabilities = output["predicted"] > 0, output["probabilities"]
        names = np.array(self.names, object)
        return {
            "label": np.array(["|".join(names[row]) for row in chosen], object),
            "probability": np.where(chosen, probabilities, 1 - probabilities).prod(axis=1),
        }

    def describe_prediction(self, label: str, names: str) -> str:
        return f"any number of these labels: {names}"

    def describe_targets(self) -> dict[str, list[str]]:
        shares = [f"{share:.0%}" for share in self.settings["frequencies"]]
        return {"Share of the training rows with each label": shares}
