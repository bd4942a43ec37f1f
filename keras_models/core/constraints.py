"""Carries a Keras weight's constraint on the tensor that stands for the weight.

A method hands the training loop plain tensors, in groups of its own. `Network` marks those that it
is called with, so the loop can apply constraints after each step without the method's help.
"""

from typing import TypeVar

import keras
import tensorflow as tf

_Structure = TypeVar("_Structure")


def mark(tensor: tf.Tensor, variable: keras.Variable) -> None:
    if variable.constraint:
        tensor.weight_constraint = variable.constraint


def copy_marks(marked: _Structure, others: _Structure) -> None:
    """Marks each tensor in `others` as its counterpart in `marked` is."""
    for source, target in zip(tf.nest.flatten(marked), tf.nest.flatten(others), strict=True):
        if constraint := getattr(source, "weight_constraint", None):
            target.weight_constraint = constraint


def apply(marked: _Structure, updated: _Structure) -> _Structure:
    """Applies the constraint of each tensor in `marked` to its counterpart in `updated`."""

    def constrained(before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
        constraint = getattr(before, "weight_constraint", None)
        return tf.ensure_shape(constraint(after), after.shape) if constraint else after

    return tf.nest.map_structure(constrained, marked, updated)
