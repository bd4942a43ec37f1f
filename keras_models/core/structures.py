"""A model's weights and updates, and functions on any nested structure of tensors."""

from typing import Any, NamedTuple

import tensorflow as tf

Tensors = tuple[Any, ...]
Nested = Any  # tensors or their specs, in any structure that `tf.nest` accepts


class Weights(NamedTuple):
    """A model's weights, by what federated training does with them."""

    trainable: Tensors  # optimised
    statistics: Tensors  # plainly averaged, as batch norm's moving mean and variance
    frozen: Tensors  # never changed, so never uploaded


def specs_of(arrays: Any) -> Any:
    return tf.nest.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), arrays)


def stacked_specs(specs: Any) -> Any:
    """Returns the specs of any number of such values, stacked."""
    return tf.nest.map_structure(lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), specs)


def batch_specs(tensors: Any) -> Any:
    """Returns the specs of any number of the rows that these tensors or specs have."""
    return tf.nest.map_structure(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), tensors)


def size_in_bytes(specs: Any) -> int:
    """Returns the size of any structure of fully shaped tensors or `tf.TensorSpec`s."""
    return sum(
        tf.TensorShape(spec.shape).num_elements() * tf.as_dtype(spec.dtype).size
        for spec in tf.nest.flatten(specs)
    )


def flatten(vector: Any) -> tf.Tensor:
    """Joins all tensors of a structure into one vector."""
    return tf.concat([tf.zeros([0]), *(tf.reshape(t, [-1]) for t in tf.nest.flatten(vector))], 0)


def unflatten(flat: tf.Tensor, like: Any) -> Any:
    """Undoes `flatten`. `like` is a structure of tensors or of `tf.TensorSpec`s."""
    shapes = [tf.TensorShape(tensor.shape) for tensor in tf.nest.flatten(like)]
    pieces = tf.split(flat, [shape.num_elements() for shape in shapes]) if shapes else []
    return tf.nest.pack_sequence_as(like, list(map(tf.reshape, pieces, shapes)))


def take(stacked: Any, index: Any) -> Any:
    """Gathers `index` along the first axis of every tensor in a structure."""
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, index), stacked)


def view(stacked: Any, index: Any) -> Any:
    """Does what `take` does for one index, with a slice, which TensorFlow need not copy."""
    return tf.nest.map_structure(lambda tensor: tensor[index], stacked)


def stack(structures: list[Any]) -> Any:
    return tf.nest.map_structure(lambda *tensors: tf.stack(tensors), *structures)


class Update(NamedTuple):
    """How training changed a model."""

    trainable: Tensors
    statistics: Tensors

    @classmethod
    def between(cls, before: Any, after: Any) -> "Update":
        """Returns `after` minus `before`: two `Weights`, or tuples with their first two fields."""
        return cls(*tf.nest.map_structure(tf.subtract, tuple(after[:2]), tuple(before[:2])))

    def added_to(self, weights: Weights) -> Weights:
        trainable = tuple(map(tf.add, weights.trainable, self.trainable))
        statistics = tuple(map(tf.add, weights.statistics, self.statistics))
        return Weights(trainable, statistics, weights.frozen)


def apply_flat_update(weights: Weights, flat: tf.Tensor) -> Weights:
    """Adds a flattened `Update` to `weights`."""
    return unflatten(flat, Update(*weights[:2])).added_to(weights)
