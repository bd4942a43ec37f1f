"""The interface of a task."""

import abc

import tensorflow as tf


class Task(abc.ABC):
    """Everything that depends on what a model predicts."""

    target_spec: tf.TensorSpec  # of a batch of targets

    @abc.abstractmethod
    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the loss of each row, [rows]."""
