"""Next-token prediction: each position of a window of text has the following token as its class."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from keras_models.base.errors import InputError
from keras_models.base.lazy import np, tf
from keras_models.tasks.base import Columns, Metric, MetricState, Prediction, Withheld
from keras_models.tasks.classification import Classification, SoftmaxTask

_MAX_LOGITS, _MAX_WINDOWS = 2**23, 32  # that are measured at once
# A client's text is thousands of windows, so a round takes only some, and averages sooner.
_DEFAULTS = {"rounds": 40, "local_epochs": 1, "steps_per_epoch": 16, "batch_size": 4}
_PRETRAINED = {"rounds": 5, "steps_per_epoch": 8, "pretrain_steps": 0}
# Adam scales each client's steps apart, so their mean is biased where clients' texts differ.
_SGD = {"optimizer": "sgd", "learning_rate": 0.4, "gradient_clip": 1.0}
# A window is many rows to a student, so the usual passes would cost ten times the clients' work.
_DISTILLING = {"distill_epochs": 1, "distill_batch_size": 32, "distill_learning_rate": 0.001}


class NextToken(SoftmaxTask):
    """Logits are [windows, length, tokens]. Targets are [windows, length, 2]: each next token's
    id, and its size in bytes, which is 0 for padding. Inputs are padded with the token `end`."""

    kind = "next_token"
    metrics: ClassVar = {
        "bits_per_byte": Metric("bits per byte", False, ""),
        "perplexity": Metric("perplexity", False, ""),
        "accuracy": Classification.metrics["accuracy"],
    }
    has_labels = False
    predicts_whole_rows = False
    reads_windows = True
    default_scheme = "iid"
    default_model = "gpt"
    headings = ("label", "probability", *metrics)
    trivial_title = "bits per byte, token frequencies"
    outputs_title = "Next tokens of"
    strata_title = "text"
    caveats = ("What it writes may repeat passages that it was trained on.",)
    score_limit = 8.0  # bits in a byte

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(outputs, settings)
        length, self.end = self.settings.get("length", 1), self.settings.get("end", outputs - 1)
        self.positions = (length,)
        self.rows_at_once = min(max(_MAX_LOGITS // (length * outputs), 1), _MAX_WINDOWS)
        self._each_token = Classification(outputs, settings)

    @property
    def target_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, *self.positions, 2], tf.int32)

    def training_defaults(
        self, options: Mapping[str, Any], *, pretrained: bool, sgd_rate: float | None
    ) -> dict[str, Any]:
        if pretrained:
            return _DEFAULTS | _PRETRAINED
        defaults: dict[str, Any] = _DEFAULTS | _DISTILLING
        if options.get("optimizer") == "adam":
            return defaults | {"learning_rate": 0.002}
        return defaults | _SGD | ({"learning_rate": 0.1} if options.get("momentum") else {})

    def check_options(self, options: Mapping[str, Any]) -> None:
        super().check_options(options)
        for flag in ("encoder", "augment"):
            if options.get(flag):
                raise InputError(f"--{flag} is not for next tokens. Leave it out.")
        if options.get("secure_sum") and not options.get("steps_per_epoch"):
            raise InputError(
                "A secure sum needs a bound on a client's windows of text. Set --steps_per_epoch."
            )

    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Scales the windows' losses so that their mean is the mean over the batch's tokens."""
        ids, present = targets[..., 0], tf.cast(targets[..., 1] > 0, tf.float32)
        losses = self._each_token.loss(
            tf.reshape(ids, [-1]), tf.reshape(logits, [-1, self.outputs])
        )
        sums = tf.reduce_sum(tf.reshape(losses, tf.shape(ids)) * present, axis=1)
        return sums / tf.reduce_mean(tf.reduce_sum(present, axis=1))

    default_loss = loss

    def check_loss(self) -> None:
        self._each_token.check_loss()

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"logits": logits}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        """Predicts each token as often as `label_counts` has it, whatever came before."""
        return {"logits": tf.cast(tf.math.log(tf.cast(label_counts + 1, tf.float64)), tf.float32)}

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        (ids, sizes), logits = tf.unstack(targets, 2, axis=2), prediction["logits"]
        nats = -tf.gather(tf.nn.log_softmax(logits), ids, batch_dims=logits.shape.rank - 1)
        by_token = {
            "bits": nats / math.log(2),
            "bytes": sizes,
            "tokens": sizes > 0,
            "correct": tf.equal(tf.argmax(logits, axis=-1, output_type=tf.int32), ids),
        }
        sums = {
            name: tf.reduce_sum(tf.where(sizes > 0, tf.cast(values, tf.float64), 0))
            for name, values in by_token.items()
        }
        return {"examples": tf.shape(targets)[0], **sums}

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        bits = tf.convert_to_tensor(state["bits"])
        return {
            "bits_per_byte": bits / state["bytes"],
            "perplexity": 2 ** (bits / state["tokens"]),
            "accuracy": tf.convert_to_tensor(state["correct"]) / state["tokens"],
        }

    def rows_by_output(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros([len(targets), 0], bool)  # no score is by token

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        return Withheld(np.zeros(0, bool))

    def answers(self, targets: tf.Tensor, prediction: Prediction) -> tuple[tf.Tensor, tf.Tensor]:
        is_token = targets[..., 1] > 0
        return targets[..., 0][is_token], tf.nn.softmax(prediction["logits"][is_token])

    def by_prediction(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.gather_nd(values, tf.where(self._present(x)))

    def by_row(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        present = tf.cast(self._present(x), tf.float32)[..., None]
        return tf.reduce_sum(values * present, axis=1) / tf.reduce_sum(present, axis=1)

    def _present(self, x: tf.Tensor) -> tf.Tensor:
        """`end` is padding, except in first place, where it opens a text."""
        return tf.not_equal(x, self.end) | tf.equal(tf.range(tf.shape(x)[1]), 0)

    def export_metric(self, asked: str | None, trained_with: str | None) -> str:
        if asked not in (None, "bits_per_byte"):
            raise InputError(
                "Only bits_per_byte means the same for every tokeniser. Leave out --metric."
            )
        return "bits_per_byte"

    def missing_outputs(self, offered: Sequence[str]) -> str | None:
        return None  # any text can be scored, whatever its column was called

    def measure_export(
        self, targets: tf.Tensor, output: Prediction, offered: Sequence[str]
    ) -> MetricState:
        """An export scores each text itself, so its scores are turned back into sums."""
        sizes, tokens, bits, accuracy = (
            tf.cast(output[name], tf.float64)
            for name in ("bytes", "tokens", "bits_per_byte", "accuracy")
        )
        sums = {
            "bits": sizes * bits,
            "bytes": sizes,
            "tokens": tokens,
            "correct": tokens * accuracy,
        }
        return {"examples": tf.size(sizes), **tf.nest.map_structure(tf.reduce_sum, sums)}

    def prediction_columns(self, output: Columns) -> Columns:
        """`label` is the likeliest token after the text, and is empty where the text should end."""
        labels = np.array([token.decode() for token in output["next_token"]], object)
        return {"label": labels, **{name: output[name] for name in ("probability", *self.metrics)}}

    def describe_prediction(self, label: str, names: str) -> str:
        return f"the next token of {names}"
