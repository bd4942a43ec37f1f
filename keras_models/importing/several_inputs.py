"""Gives a user's model the single input that rounds need, where it or the data has several."""

import contextlib
import itertools

import keras
import tensorflow as tf

from keras_models.architectures import mixed
from keras_models.base.errors import InputError
from keras_models.core.topology import Symbolic, library_of, replay, rewire, row_shape
from keras_models.importing import surgery


def join_inputs(
    model: keras.Model,
    shape: tuple[int, ...],
    table_width: int,
    tokens: int,
    pixels: surgery.Pixels,
    origin: object,
) -> keras.Model:
    """Feeds `model` from packed rows. One input gets the text or image of `shape`, if the data has
    one, and the others get consecutive parts of the table."""
    library, inputs, fed = library_of(model), list(model.inputs), {}
    if table_width:
        row, main, table = mixed.packed_input(shape, table_width, tokens, library)
        own = _main_input(model)
        fed[id(own)] = surgery.convert_rows(main, main_branch(model), pixels, origin, tokens)
    elif tokens or len(shape) > 1:
        raise InputError(
            f"{origin} has {len(inputs)} inputs, and the data has only its "
            f"{'text' if tokens else 'images'}. Partition it with --columns, or use one input."
        )
    else:
        row = table = library.Input(shape, name="packed_row")
    others = [one for one in inputs if id(one) not in fed]
    widths = [tf.TensorShape(row_shape(one)).num_elements() or 0 for one in others]
    if others and (sum(widths) != table.shape[1] or not all(widths)):
        listed = ", ".join(f"{one.name!r} {tuple(one.shape[1:])}" for one in others)
        raise InputError(
            f"{origin} takes the table as {listed}, and the table has {table.shape[1]} values a "
            "row: a number's value, a flag where some are missing, and one for each category. "
            "Give those inputs as many values in all."
        )
    for at, (one, end) in enumerate(zip(others, itertools.accumulate(widths), strict=True)):
        part = mixed.take(table, end - widths[at], one.shape[1:], f"input_{at}", library)
        fed[id(one)] = part
    return rewire(model, row, replay(model, *(fed[id(one)] for one in inputs)))


def main_branch(model: keras.Model) -> keras.Model:
    """Returns the layers from the text or image to the first weights that only it reaches."""
    for layer in model.layers if len(model.inputs) > 1 else ():
        # Keras refuses a model whose output also needs another input.
        with contextlib.suppress(ValueError):
            if layer.trainable_weights:
                return library_of(model).Model(_main_input(model), layer.output)
    return model if len(model.inputs) == 1 else library_of(model).Model(*[_main_input(model)] * 2)


def _main_input(model: keras.Model) -> Symbolic:
    fitting = (
        one for one in model.inputs if tf.as_dtype(one.dtype).is_integer or len(one.shape) > 2
    )
    return next(fitting, model.inputs[0])
