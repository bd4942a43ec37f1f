"""Classification: each row has one class."""

import tensorflow as tf

from keras_models.tasks.base import Task


class Classification(Task):
    target_spec = tf.TensorSpec([None], tf.int32)

    def __init__(self, classes: int) -> None:
        self.classes = classes

    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
