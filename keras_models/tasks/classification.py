"""Classification: each row has one class."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
    Task,
    Withheld,
    auc,
    count,
    mean_of_known,
)
from keras_models.tasks.losses import LossFn, keras_name, takes_logits
from keras_models.tasks.targets import Labels, Targets

MANY_VALUES = 20  # more different numbers than this may be a quantity, and not classes
MAX_CONFUSION_CLASSES = 200  # the matrix grows with their square, and the model only with them
_CONFIDENCE_BINS = 15  # of the calibration error, as in Guo et al. 2017


class SoftmaxTask(Task):
    """A base for tasks whose outputs are logits. Models are combined as probabilities."""

    activation = "softmax"

    def soften(self, logits: tf.Tensor, temperature: float) -> tf.Tensor:
        return logits if temperature == 1 else logits / temperature

    def soft_targets(self, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        return tf.nn.softmax(self.soften(logits, temperature))

    def divergence(self, soft: tf.Tensor, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        """Returns `T² · KL(soft ‖ student)`."""
        terms = soft * (tf.math.log(soft + 1e-30) - tf.nn.log_softmax(logits / temperature))
        return temperature**2 * tf.reduce_mean(tf.reduce_sum(terms, axis=-1))

    def average(self, logits: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
        log_shares = tf.reshape(tf.math.log(shares), [-1] + [1] * (logits.shape.rank - 1))
        return tf.reduce_logsumexp(tf.nn.log_softmax(logits) + log_shares, axis=0)


class Classification(SoftmaxTask):
    """A target is the index of a class, and the outputs are the logits of a softmax."""

    kind = "classification"
    metrics: ClassVar = {
        "accuracy": Metric("accuracy"),
        "balanced_accuracy": Metric("balanced"),
        "macro_f1": Metric("macro F1"),
        "auc": Metric("AUC"),
        "log_loss": Metric("log loss", False, "nats"),
        "brier": Metric("Brier", False, ""),
        "calibration_error": Metric("calibration error", False),
    }
    has_classes = True
    outputs_may_differ = True
    row_level = (RANKED, "overconfidence")
    by_output = ("balanced_accuracy", "macro_f1", "auc")
    withheld_note = (
        "At {sites}, a class has fewer than five people. So balanced accuracy, macro F1 and AUC "
        "leave out those rows, recall and the confusion matrix leave out that class and one more, "
        "and the score of a constant guess there is an estimate."
    )
    headings = ("label", "probability")
    trivial_title = "commonest class"
    outputs_title = "Classes"
    strata_title = "label"

    @classmethod
    def detect(cls, labels: Labels) -> list[str]:
        """Takes any labels, and names another task where they might be meant for it."""
        if labels.declares_classes:
            return []
        numbers = labels.distinct_numbers()
        if numbers is None and labels.are_lists():
            return [
                f"{labels.label!r} seems to hold lists, and each different list is one class. To "
                "predict their items, pass --task multilabel."
            ]
        if numbers is not None and (len(numbers) > MANY_VALUES or (numbers % 1).any()):
            return [
                f"The {len(numbers):,} different numbers in {labels.label!r} are taken as classes. "
                "To predict a quantity, pass --task regression."
            ]
        return []

    @classmethod
    def read_targets(cls, labels: Labels) -> Targets:
        if labels.columns:
            raise InputError(
                f"--label gives {len(labels.columns)} labels a row, and a classifier predicts one. "
                "Name one, or pass --task multilabel or --task regression."
            )
        return labels.as_classes(
            "For quantities pass --task regression, and for lists --task multilabel."
        )

    @classmethod
    def check_targets(cls, targets: Targets, labels: Labels) -> list[str]:
        names, indices, notes = targets.names, targets.values, []
        train, test = indices[labels.is_main], np.unique(indices[labels.is_test])
        if len(np.unique(train)) < 2 and not labels.at_site:
            raise InputError(
                f"{labels.input_name} has only one class, {names[indices[0]]!r}, in "
                f"{labels.label!r}. A classifier needs two or more: check --label."
            )
        if unseen := [repr(names[index]) for index in np.setdiff1d(test, train)]:
            problem = (
                f"No model can predict {', '.join(unseen[:5])}. If training spells them "
                f"differently, as {names[train[0]]!r}, pass --rename_labels old=new."
            )
            if len(unseen) == len(test):
                raise InputError(f"No label of the test split occurs in training. {problem}")
            notes.append(
                f"Warning: not every label of the test split occurs in training. {problem}"
            )
        if rare := [names[index] for index in np.flatnonzero(np.bincount(indices) == 1)]:
            listed = ", ".join(rare[:10])
            notes.append(f"Classes with only one example: {listed}. Check the labels.")
        return notes

    @classmethod
    def stratify(cls, targets: Targets) -> tuple[list[str], np.ndarray]:
        return targets.names, targets.values

    @property
    def target_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec([None], tf.int32)

    def resolve_metric(self, metric: str | None) -> str:
        if metric == "auc" and self.outputs != 2:
            raise InputError(f"--metric auc needs two classes, not {self.outputs}. Try macro_f1.")
        return super().resolve_metric(metric)

    def model_settings(self, loss: str | None) -> dict[str, Any] | None:
        """Leaves out the classes' names, so that a model's spec suits any classes."""
        if loss:
            return {"kind": self.kind, "loss": loss}
        return None if type(self) is Classification else {"kind": self.kind}

    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)

    def loss_gradient(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        if self.settings.get("loss"):
            return super().loss_gradient(targets, logits)
        return tf.nn.softmax(logits) - tf.one_hot(targets, self.outputs)

    def custom_loss(self, function: LossFn, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Gives one of Keras's losses the one-hot targets and probabilities that it expects."""
        if name := keras_name(function):
            targets = targets if "sparse" in name else tf.one_hot(targets, self.outputs)
            logits = logits if takes_logits(function) else keras.activations.softmax(logits)
        return function(targets, logits)

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"probabilities": tf.nn.softmax(logits)}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        mix = tf.cast((label_counts + 1) / tf.reduce_sum(label_counts + 1), tf.float32)
        return {"probabilities": tf.tile(mix[None], [tf.size(targets), 1])}

    def export_outputs(self, prediction: Prediction, names: tf.Tensor) -> Prediction:
        class_id = prediction.get("class_id", tf.argmax(prediction["probabilities"], axis=1))
        return {**prediction, "class_id": class_id, "label": tf.gather(names, class_id)}

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        """Takes a `class_id` in the prediction as given. A negative one is none of the classes."""
        probabilities, classes = prediction["probabilities"], self.outputs
        chosen = tf.cast(prediction.get("class_id", tf.argmax(probabilities, axis=1)), tf.int32)
        state = {
            "examples": tf.size(targets),
            "actual": count(targets, classes),
            "predicted": count(chosen, classes),
            "correct": count(tf.where(tf.equal(targets, chosen), targets, -1), classes),
            **self._probability_sums(targets, probabilities, tf.equal(targets, chosen)),
        }
        if classes <= MAX_CONFUSION_CLASSES:
            cells = count(tf.where(chosen < 0, -1, targets * classes + chosen), classes**2)
            state["confusion"] = tf.reshape(cells, [classes, classes])  # a row for each true class
        if classes == 2:
            pairs = [tf.cast(targets, tf.float32), probabilities[:, 1]]
            state[RANKED] = tf.stack(pairs, axis=1)[:, None]
        return state

    def _probability_sums(
        self, targets: tf.Tensor, probabilities: tf.Tensor, correct: tf.Tensor
    ) -> MetricState:
        of_truth, confidence, squares = (
            tf.cast(values, tf.float64)
            for values in (
                tf.gather(probabilities, targets, batch_dims=1),
                tf.reduce_max(probabilities, axis=1),
                tf.reduce_sum(tf.square(probabilities), axis=1),
            )
        )
        bins = tf.cast(tf.math.ceil(confidence * _CONFIDENCE_BINS), tf.int32) - 1
        gaps = confidence - tf.cast(correct, tf.float64)
        return {
            "log_loss": -tf.reduce_sum(tf.math.log(tf.maximum(of_truth, EPSILON))),
            "squared_error": tf.reduce_sum(squares - 2 * of_truth + 1),
            "overconfidence": tf.math.unsorted_segment_sum(
                gaps, tf.clip_by_value(bins, 0, _CONFIDENCE_BINS - 1), _CONFIDENCE_BINS
            ),
        }

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        actual, predicted, correct = (
            tf.cast(state[name], tf.float64) for name in ("actual", "predicted", "correct")
        )
        rows = tf.reduce_sum(actual)
        return {
            "accuracy": tf.reduce_sum(correct) / rows,
            "balanced_accuracy": mean_of_known(correct / actual),
            "macro_f1": mean_of_known(2 * correct / (actual + predicted)),
            **({"auc": auc(state[RANKED])[0]} if RANKED in state else {}),
            "log_loss": state["log_loss"] / rows,
            "brier": state["squared_error"] / rows / (2 if self.outputs == 2 else 1),
            "calibration_error": tf.reduce_sum(tf.abs(state["overconfidence"])) / rows,
            "recall_by_class": correct / actual,
        }

    def summed_apart(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        return (targets == label for label in np.unique(targets))

    def rows_by_output(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None] == np.arange(self.outputs)

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        counts = people_behind(self.rows_by_output(targets), people)
        rare = with_cover(are_few(counts), counts)
        return Withheld(rare, self.by_output if rare.any() else (), are_in_totals=True)

    def typical_targets(self, label_counts: np.ndarray) -> np.ndarray:
        ends = np.cumsum(label_counts) / max(np.sum(label_counts), 1)
        places = (np.arange(TYPICAL_ROWS) + 0.5) / TYPICAL_ROWS
        return np.searchsorted(ends[:-1], places).astype(np.int32)

    def measure_export(
        self, targets: tf.Tensor, output: Prediction, offered: Sequence[str]
    ) -> MetricState:
        places = {name: place for place, name in enumerate(self.names)}
        class_id = tf.gather([places.get(name, -1) for name in offered], output["class_id"])
        probabilities = self._aligned(output["probabilities"], offered)
        return self.measure(targets, {"probabilities": probabilities, "class_id": class_id})

    def prediction_columns(self, output: Columns) -> Columns:
        labels = np.array(self.names, object)[output["class_id"]]
        chosen = output["probabilities"][np.arange(len(labels)), output["class_id"]]
        return {"label": labels, "probability": chosen}

    def describe_prediction(self, label: str, names: str) -> str:
        return f"{label}: {names}"
