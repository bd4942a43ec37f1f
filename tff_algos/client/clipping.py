"""Sums people's gradients, each clipped to a norm, as DP-SGD needs.

The loss is traced for a single row, and then vectorised. So no row can affect another's gradient,
whatever the model or the loss does with a batch. A row's gradient of a dense layer's kernel is the
outer product of the layer's input and its output's gradient. Those two factors give the norms and
the sum, so that product is never made (Goodfellow 2015, arXiv:1510.01799).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core import constraints
from keras_models.core.structures import Nested, specs_of, take
from keras_models.experts.routing import by_expert as by_row
from tff_algos.client.loop import repeat
from tff_algos.core.vectorize import CannotVectorize, vectorize_any

RowLoss = Callable[[Any, Any, tf.Tensor], tf.Tensor]  # (weights, a batch of one row, seed) -> loss
_MAX_ROWS, _MAX_VALUES = 256, 2**23  # that are worked on at once
# Norms from factors are raised by these, so that no rounding or underflow makes one too small.
_ROUNDING, _UNDERFLOW = 1e-4, 1e-25


class Factors(NamedTuple):
    """Stands for each row's gradient of a dense layer's kernel."""

    inputs: tf.Tensor
    output_gradients: tf.Tensor


RowGradients = list[tf.Tensor | Factors]  # for each weight, with a first axis of rows


def clipped_sum(
    loss: RowLoss,
    weights: Nested,
    data: Nested,
    rows: tf.Tensor,
    sizes: tf.Tensor,
    clip: float,
    seed: tf.Tensor,
) -> list[tf.Tensor]:
    """Returns the sum over people of the gradient of their mean loss, for each weight.

    A person's gradient is scaled down to the norm `clip`. If it is not finite, it counts as zero.

    Args:
        rows: Which rows of `data` to use. Those of one person follow each other.
        sizes: How many of them each person has.
        seed: Each row's dropout derives from it.
    """
    gradients_of, limit = _row_gradients(loss, weights, data, seed)
    zeros = [*map(tf.zeros_like, tf.nest.flatten(weights))]
    ends = tf.cumsum(sizes)

    def add_people(first: tf.Tensor, total: list[tf.Tensor]) -> Any:
        start = ends[first] - sizes[first]
        last = tf.searchsorted(ends, [start + limit], side="right")[0]

        def people_who_fit() -> list[tf.Tensor]:
            return _clipped(gradients_of(rows[start : ends[last - 1]]), sizes[first:last], clip)

        def large_person() -> list[tf.Tensor]:
            rows_of_person = rows[start : ends[first]]

            def add_rows(done: tf.Tensor, sums: list[tf.Tensor]) -> Any:
                gradients = gradients_of(rows_of_person[done : done + limit])
                return done + limit, _added(sums, [*map(_sum_over_rows, gradients)])

            count = tf.cast(sizes[first], tf.float32)
            means = [whole[None] / count for whole in repeat(sizes[first], add_rows, zeros)]
            return _clipped(means, tf.ones([1], tf.int32), clip)

        more = tf.cond(last > first, people_who_fit, large_person, name="people")
        return tf.maximum(last, first + 1), _added(total, tf.nest.flatten(more))

    return tf.nest.flatten(repeat(tf.size(sizes), add_people, zeros))


def _row_gradients(
    loss: RowLoss, weights: Nested, data: Nested, seed: tf.Tensor
) -> tuple[Callable[[tf.Tensor], RowGradients], int]:
    """Returns a function from rows' numbers to their gradients, and how many it may be given."""

    def of_row(values: Nested, row: Nested, row_seed: tf.Tensor) -> RowGradients:
        flat = tf.nest.flatten(values)
        with tf.GradientTape() as tape:
            tape.watch(flat)
            value = loss(values, tf.nest.map_structure(lambda cells: cells[None], row), row_seed)
        constraints.copy_marks(values, weights)
        products = [*map(_only_product, flat)]
        sources = [op.outputs[0] if op else w for op, w in zip(products, flat, strict=True)]
        gradients = tape.gradient(value, sources, unconnected_gradients="zero")
        dense = (tf.reshape(g, source.shape) for g, source in zip(gradients, sources, strict=True))
        return [
            Factors(op.inputs[0][0], gradient[0]) if op else gradient
            for op, gradient in zip(products, dense, strict=True)
        ]

    row_spec = tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape[1:], t.dtype), data)
    traced = tf.function(of_row, autograph=False).get_concrete_function(
        specs_of(weights), row_spec, tf.TensorSpec([2], tf.int64)
    )
    result_spec = specs_of(traced.structured_outputs)

    def trace(mapped: Callable[..., Any]) -> Callable[[tf.Tensor], RowGradients]:
        def of_rows(rows: tf.Tensor) -> RowGradients:
            seeds = seed + tf.cast(rows, tf.int64)[:, None]
            return mapped(lambda pair: traced(weights, *pair), (take(data, rows), seeds))

        rows_spec = tf.TensorSpec([None], tf.int32)
        return tf.function(of_rows, autograph=False).get_concrete_function(rows_spec)

    try:
        gradients_of = trace(vectorize_any)
    except CannotVectorize:
        gradients_of = trace(
            lambda call, rows: tf.map_fn(call, rows, fn_output_signature=result_spec)
        )
    return gradients_of, min(max(_MAX_VALUES // _values_per_row(traced), 1), _MAX_ROWS)


def _only_product(weight: tf.Tensor) -> tf.Operation | None:
    """Returns the op that multiplies one row vector by `weight`, if nothing else reads that."""
    ops = weight.consumers()
    if len(ops) != 1 or ops[0].type != "MatMul" or ops[0].inputs[0] is weight:
        return None
    is_transposed = ops[0].get_attr("transpose_a") or ops[0].get_attr("transpose_b")
    return ops[0] if ops[0].inputs[0].shape[0] == 1 and not is_transposed else None


def _values_per_row(traced: Any) -> int:
    """Estimates a row's memory, as the size of its gradients and of its largest activation."""
    tensors = (tensor for op in traced.graph.get_operations() for tensor in op.outputs)
    activations = (t.shape.num_elements() or 0 for t in tensors if t.shape.rank and t.shape[0] == 1)
    return sum(output.shape.num_elements() for output in traced.outputs) + max(activations)


def _clipped(gradients: Sequence[Any], sizes: tf.Tensor, clip: float) -> list[tf.Tensor]:
    """Does what `clipped_sum` does, for the gradients of a few people's rows."""
    people, counts = tf.repeat(tf.range(tf.size(sizes)), sizes), tf.cast(sizes, tf.float32)
    parts = [g if isinstance(g, Factors) else tf.math.segment_sum(g, people) for g in gradients]
    squares = tf.add_n([_squared_norms(part, people, counts) for part in parts])
    scales = tf.minimum(1 / counts, clip * tf.math.rsqrt(squares))
    scales = tf.where(tf.math.is_finite(squares), scales, 0.0)
    row_scales = tf.gather(scales, people)[:, None]

    def scaled(part: Any) -> Any:
        # An ordinary product would keep a NaN.
        if not isinstance(part, Factors):
            return tf.math.multiply_no_nan(part, by_row(scales, part))
        inputs = tf.where(row_scales > 0, part.inputs, 0.0)
        return Factors(inputs, tf.math.multiply_no_nan(part.output_gradients, row_scales))

    return [_sum_over_rows(scaled(part)) for part in parts]


def _squared_norms(part: Any, people: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Returns each person's squared norm, from their sums or from their rows' factors."""
    if not isinstance(part, Factors):
        return _squares(part)
    by_rows = (_squares(part[0]) + _UNDERFLOW) * (_squares(part[1]) + _UNDERFLOW)

    def with_pairs() -> tf.Tensor:
        inputs, outputs = (tf.matmul(factor, factor, transpose_b=True) for factor in part)
        products = tf.where(tf.equal(people[:, None], people), inputs * outputs, 0.0)
        exact = tf.math.segment_sum(tf.reduce_sum(products, axis=1), people)
        return exact + _ROUNDING * counts * tf.math.segment_sum(by_rows, people)

    return tf.cond(tf.size(people) > tf.size(counts), with_pairs, lambda: by_rows)


def _squares(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows), axis=list(range(1, rows.shape.rank)))


def _sum_over_rows(gradients: Any) -> tf.Tensor:
    if isinstance(gradients, Factors):
        return tf.matmul(*gradients, transpose_a=True)
    return tf.reduce_sum(gradients, axis=0)


def _added(totals: Nested, more: list[tf.Tensor]) -> list[tf.Tensor]:
    pairs = zip(tf.nest.flatten(totals), more, strict=True)
    return [total + tf.ensure_shape(addend, total.shape) for total, addend in pairs]
