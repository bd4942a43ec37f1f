"""Adapts a model that was made elsewhere to a dataset, and copies weights between models."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import keras
import numpy as np
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core import checks, keras_compat, layer_patches, packing
from keras_models.core.keras_compat import all_layers, own_weights
from keras_models.core.network import Network
from keras_models.core.topology import (
    Symbolic,
    head_of,
    is_subclassed,
    library_of,
    replay,
    require_one_input,
    rewire,
    row_shape,
    without_head,
)
from keras_models.tasks.base import Task

Pixels = Literal["centred", "unit", "raw"]
PIXEL_RANGES = {"centred": "−0.5 to 0.5", "unit": "0 to 1", "raw": "0 to 255"}
_FROM_CENTRED = {"unit": (1.0, 0.5), "raw": (255.0, 127.5)}  # scale and offset
_MAX_SCALED_PIXEL = 10  # root mean square: about 1 once standardised, and 147 before


def adapt_input(
    model: keras.Model, shape: tuple[int, ...], pixels: Pixels, origin: object, tokens: int = 0
) -> keras.Model:
    """Puts layers before `model` that convert encoded rows of `shape` to its input."""
    require_one_input(model)
    inputs = library_of(model).Input(shape, dtype="int32" if tokens else "float32")
    x, original = _convert_rows(inputs, model, pixels, origin, tokens), model.inputs[0]
    if x is inputs and (row_shape(original), original.dtype) == (shape, inputs.dtype):
        return model
    return rewire(model, inputs, replay(model, x))


def _convert_rows(
    x: Symbolic, model: keras.Model, pixels: Pixels, origin: object, tokens: int
) -> Symbolic:
    """Gives the encoded rows `x` the pixel range and the shape that `model` takes."""
    library, expected, shape = library_of(model), row_shape(model.inputs[0]), row_shape(x)
    fits = len(expected) == len(shape) and all(
        a in (None, b) for a, b in zip(expected, shape, strict=True)
    )
    if tokens:
        _require_embedding(model, tokens, origin)
    if pixels != "centred":
        x = library.layers.Rescaling(*_FROM_CENTRED[pixels], name="from_centred_pixels")(x)
    if not fits:
        squeezed = [[size for size in sizes if size != 1] for sizes in (expected, shape)]
        if squeezed[0] not in (squeezed[1], [math.prod(shape)]):
            raise InputError(
                f"{origin} does not fit the data at its first layer, {_first_layer(model).name!r}: "
                f"it takes rows of shape {expected}, and the data's are {shape}. Use a model of "
                f"that input shape{', or set --max_tokens' * bool(tokens)}."
            )
        x = library.layers.Reshape(expected, name="to_own_shape")(x)
    return x


def _require_embedding(model: keras.Model, tokens: int, origin: object) -> None:
    first = _first_layer(model)
    rows = getattr(first, "input_dim", None)  # a layer of the user's own may do without
    if rows < tokens if rows else type(first).__module__.startswith(("keras.", "tf_keras.")):
        raise InputError(
            f"{origin} does not fit the data at its first layer, {first.name!r}: text comes as "
            f"token ids below {tokens}. Start it with Embedding({tokens}, ...)."
        )


def join_inputs(
    model: keras.Model,
    shape: tuple[int, ...],
    table_width: int,
    tokens: int,
    pixels: Pixels,
    origin: object,
) -> keras.Model:
    """Feeds `model` from packed rows. One input gets the text or image of `shape`, if the data has
    one, and the others get consecutive parts of the table."""
    library, inputs, fed = library_of(model), list(model.inputs), {}
    if table_width:
        row, main, table = packing.packed_input(shape, table_width, tokens, library)
        main_input = _main_input(model)
        fed[id(main_input)] = _convert_rows(main, main_branch(model), pixels, origin, tokens)
    elif tokens or len(shape) > 1:
        raise InputError(
            f"{origin} has {len(inputs)} inputs, and the data has only its "
            f"{'text' if tokens else 'images'}. Partition it with --columns, or use one input."
        )
    else:
        row = table = library.Input(shape, name="packed_row")
    others = [tensor for tensor in inputs if id(tensor) not in fed]
    widths = [tf.TensorShape(row_shape(tensor)).num_elements() or 0 for tensor in others]
    if others and (sum(widths) != table.shape[1] or not all(widths)):
        listed = ", ".join(f"{tensor.name!r} {row_shape(tensor)}" for tensor in others)
        raise InputError(
            f"{origin} takes the table as {listed}, and the table has {table.shape[1]} values a "
            "row: a number's value, a flag where some are missing, and one for each category. "
            "Give those inputs as many values in all."
        )
    for index, (tensor, end) in enumerate(zip(others, itertools.accumulate(widths), strict=True)):
        part = packing.take(table, end - widths[index], tensor.shape[1:], f"input_{index}", library)
        fed[id(tensor)] = part
    return rewire(model, row, replay(model, *(fed[id(tensor)] for tensor in inputs)))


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
        tensor
        for tensor in model.inputs
        if tf.as_dtype(tensor.dtype).is_integer or len(tensor.shape) > 2
    )
    return next(fitting, model.inputs[0])


def keep_binary_head(model: keras.Model) -> keras.Model:
    """Reads one linear unit as the logit of the second of two classes, by adding a sigmoid."""
    layers, last = library_of(model).layers, keras_compat.output_layer(model)
    linear = isinstance(last, layers.Dense) and last.activation.__name__ == "linear"
    if not (linear and is_classifier(model, 1)):
        return model
    sigmoid = layers.Activation("sigmoid", name="sigmoid_of_own_logit")
    return rewire(model, model.inputs[0], sigmoid(model.outputs[0]))


def fit_to_masks(model: keras.Model, shape: tuple[int, ...], origin: object) -> keras.Model:
    """Requires logits of this `shape`. For two classes, one sigmoid or logit a pixel will do."""
    given = row_shape(model.outputs[0])
    if given == shape:
        return model
    if (given, shape[-1]) != ((*shape[:-1], 1), 2):
        raise InputError(
            f"{origin} gives rows of shape {given}, and these masks need {shape}. End it with "
            f"Conv2D({shape[-1]}, 1) at the image's size."
        )
    activation = getattr(keras_compat.output_layer(model), "activation", None)
    if getattr(activation, "__name__", "") == "sigmoid":
        return model
    sigmoid = library_of(model).layers.Activation("sigmoid", name="sigmoid_of_own_logit")
    return rewire(model, model.inputs[0], sigmoid(model.outputs[0]))


def has_head_for(model: keras.Model, task: Task) -> bool:
    """Says whether the model gives the task's outputs, from a layer that the task allows."""
    is_allowed = task.keeps_own_head or type(head_of(model)) is type(task.head("zeros"))
    return is_allowed and row_shape(model.outputs[0]) == (task.outputs,)


def replace_head(model: keras.Model, task: Task, seed: int) -> keras.Model:
    """Gives the model a new head for the task. An old head that is no dense layer stays."""
    library, head = library_of(model), head_of(model)
    dense = isinstance(head, library.layers.Dense)
    features = keras_compat.input_in(model, head) if dense else model.outputs[0]
    if len(features.shape) == 4:
        features = library.layers.GlobalAveragePooling2D(name="pool_for_new_head")(features)
    features = library.layers.Flatten(name="flatten_for_new_head")(features)
    initializer = library.initializers.GlorotUniform(seed)
    if task.keeps_own_head:
        new = library.layers.Dense(task.outputs, kernel_initializer=initializer, name="new_head")
    elif library is keras:
        new = task.head(initializer)
        new.name = "new_head"
    else:
        raise InputError(
            f"A model for {task.kind} ends in a layer of Keras 3, and this one is of Keras 2. "
            "Build it with `import keras`."
        )
    return without_head(model, new(features))


def is_classifier(model: keras.Model, classes: int) -> bool:
    """Says whether the model has an output for each class, or one sigmoid unit for two."""
    shape = row_shape(model.outputs[0])
    return shape == (classes,) or ((shape, classes) == ((1,), 2) and Network(model).is_binary)


def usual_pixels(model: keras.Model, shape: tuple[int, ...]) -> Pixels:
    """Guesses a model's pixel range from what reaches its first trainable layer. The model takes
    raw pixels if it scales them down, or if it subtracts a mean that only they have."""
    expected = model.inputs[0].shape[1:]
    sizes = [size or data for size, data in zip(expected, (*shape, 1, 1), strict=False)]
    image = np.random.default_rng(0).random([1, *sizes], np.float32)
    unit, raw = (
        np.sqrt(np.mean(_first_trained_input(model, image * top) ** 2)) for top in (1, 255)
    )
    return "raw" if raw < max(_MAX_SCALED_PIXEL, unit) else "unit"


class _Reached(BaseException):
    """Ends a model's call early. Keras would rewrite an `Exception`."""


def _first_trained_input(model: keras.Model, x: np.ndarray) -> np.ndarray:
    def stop(inputs: Any, *_: object, **__: object) -> NoReturn:
        raise _Reached(tf.nest.flatten(inputs)[0])

    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if own_weights(layer, trainable_only=True) and not is_subclassed(layer):
                stack.enter_context(keras_compat.patched(layer, call=stop))
        try:
            model(x, training=False)
        except _Reached as reached:
            return np.asarray(reached.args[0], np.float64)
    return x


def copy_weights(source: keras.Model, target: keras.Model, origin: object) -> None:
    """Copies the weights of `source` into `target`, layer by layer."""
    require_same_layers(target, source, origin, "the model", "Pass a --model like it, or none.")
    for theirs, ours in zip(_weighted(source), _weighted(target), strict=True):
        for value, variable in zip(own_weights(theirs), own_weights(ours), strict=True):
            variable.assign(value.numpy())
    layer_patches.refresh_normalizations(target)


def require_same_layers(
    model: keras.Model, other: keras.Model, origin: object, what: str, advice: str
) -> None:
    """Raises unless both have weights of the same shapes, layer by layer. The message calls `other`
    by its `origin` and `model` by `what`, and ends with `advice`."""

    def shapes(layer: Any) -> Any:
        return layer and [tuple(weight.shape) for weight in own_weights(layer)]

    for ours, theirs in itertools.zip_longest(_weighted(model), _weighted(other)):
        if shapes(ours) != shapes(theirs):
            raise InputError(
                f"{origin} does not match {what} at the layer {(theirs or ours).name!r}: it has "
                f"{shapes(theirs) or 'nothing'}, and {what} {shapes(ours) or 'nothing'}. {advice}"
            )


def _first_layer(model: keras.Model) -> keras.layers.Layer:
    return (_weighted(model) or model.layers)[0]


def _weighted(model: keras.Model) -> list[keras.layers.Layer]:
    return [layer for layer in all_layers(model) if own_weights(layer)]


def fit_as_plain_chain(
    model: keras.Model, fit: Callable[[keras.Model], keras.Model], name: str
) -> keras.Model:
    """Returns `fit(model)` for a spec that says `plain_reading`, so that its stored weights fit.

    Such a model was trained as the bare chain of layers from its input to its output. The changes
    here make `Network` read it in the same way.
    """
    checks.warn_once(
        f"{name} was trained by a release that ignored add_loss, and that took probabilities for "
        "logits unless they came straight from a softmax activation. Both now work as in Keras. "
        "If the model has either, its probabilities and any further training differ."
    )
    checks.exempt(model)
    library = library_of(model)
    for layer in filter(layer_patches.is_adapted, all_layers(model)):
        _ignore_adapted_statistics(layer)
    outputs = model.outputs[0]
    if tuple(outputs.shape[1:]) == (1,):  # it was not read as a classifier of two classes
        outputs = library.layers.Rescaling(1.0, name="plain_number")(outputs)
    bare = library.Model(model.inputs[0], outputs)
    result = fit(bare)
    # The layers that only a loss uses were stored with a model that needed no change.
    if result is bare and outputs is model.outputs[0]:
        result = fit(model)
    vars(result)["fedweave_head"] = [layer for layer in result.layers if layer.weights][-1]
    return result


def _ignore_adapted_statistics(layer: keras.layers.Layer) -> None:
    """Makes a `Normalization` keep the mean and variance that it was built with."""
    del vars(layer)["adapt_mean"]  # the variable stays among its weights
    layer.count._dtype = tf.float32  # so that it is sorted with the mean and the variance
    # A .keras file would apply the statistics, so the layer must not pass for a built-in one.
    layer.__class__ = type("FixedNormalization", (type(layer),), {"__module__": __name__})
