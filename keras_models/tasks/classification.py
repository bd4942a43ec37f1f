"""Classification: each row has one class."""

import numpy as np
import tensorflow as tf

from keras_models.tasks.base import RANKED, MetricState, Prediction, Task, auc, mean_of_known

MAX_CONFUSION_CLASSES = 200  # the matrix grows with their square, and the model only with them


class Classification(Task):
    kind = "classification"
    target_spec = tf.TensorSpec([None], tf.int32)

    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"probabilities": tf.nn.softmax(logits)}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        mix = np.float32((label_counts + 1) / np.sum(label_counts + 1))
        return {"probabilities": tf.tile(mix[None], [tf.size(targets), 1])}

    def export_outputs(self, prediction: Prediction, names: tf.Tensor) -> Prediction:
        class_id = tf.argmax(prediction["probabilities"], axis=1)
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
        }
        if classes <= MAX_CONFUSION_CLASSES:
            cells = count(tf.where(chosen < 0, -1, targets * classes + chosen), classes**2)
            state["confusion"] = tf.reshape(cells, [classes, classes])  # a row for each true class
        if classes == 2:
            pairs = [tf.cast(targets, tf.float32), probabilities[:, 1]]
            state[RANKED] = tf.stack(pairs, axis=1)[:, None]
        return state

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        actual, predicted, correct = (
            tf.cast(state[name], tf.float64) for name in ("actual", "predicted", "correct")
        )
        return {
            "accuracy": tf.reduce_sum(correct) / tf.reduce_sum(actual),
            "balanced_accuracy": mean_of_known(correct / actual),
            "macro_f1": mean_of_known(2 * correct / (actual + predicted)),
            **({"auc": auc(state[RANKED])[0]} if RANKED in state else {}),
            "recall_by_class": correct / actual,
        }


def count(values: tf.Tensor, length: int) -> tf.Tensor:
    """Counts how often each of 0 to `length` - 1 occurs. Negative values are left out."""
    return tf.math.unsorted_segment_sum(tf.ones_like(values), values, length)
