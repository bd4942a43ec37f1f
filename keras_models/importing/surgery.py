"""Adapts a model that was made elsewhere to a dataset, and copies weights between models."""

import itertools
import math
from typing import Any, Literal

from keras_models.base.errors import InputError
from keras_models.core.keras_compat import all_layers, own_weights
from keras_models.core.network import head_of, library_of, require_one_input

Pixels = Literal["centred", "unit", "raw"]
PIXEL_RANGES = {"centred": "−0.5 to 0.5", "unit": "0 to 1", "raw": "0 to 255"}
_FROM_CENTRED = {"unit": (1.0, 0.5), "raw": (255.0, 127.5)}  # scale and offset


def adapt_input(
    model: Any, shape: tuple[int, ...], pixels: Pixels, origin: object, tokens: int = 0
) -> Any:
    """Puts layers before `model` that convert encoded rows of `shape` to its input."""
    require_one_input(model)
    keras, own = library_of(model), tuple(model.inputs[0].shape[1:])
    fits = len(own) == len(shape) and all(a in (None, b) for a, b in zip(own, shape, strict=True))
    dtype = "int32" if tokens else "float32"
    if tokens:
        _require_embedding(model, tokens, origin)
    if own == shape and pixels == "centred" and model.inputs[0].dtype == dtype:
        return model
    x = inputs = keras.Input(shape, dtype=dtype)
    if pixels != "centred":
        x = keras.layers.Rescaling(*_FROM_CENTRED[pixels], name="from_centred_pixels")(x)
    if not fits:
        squeezed = [[size for size in one if size != 1] for one in (own, shape)]
        if squeezed[0] not in (squeezed[1], [math.prod(shape)]):
            raise InputError(
                f"{origin} does not fit the data at its first layer, {_weighted(model)[0].name!r}: "
                f"it takes rows of shape {own}, and the data's are {shape}. Use a model of that "
                f"input shape{', or set --max_tokens' * bool(tokens)}."
            )
        x = keras.layers.Reshape(own, name="to_own_shape")(x)
    return keras.Model(inputs, model.call(x))  # `call` keeps the layers apart, not as one model


def _require_embedding(model: Any, tokens: int, origin: object) -> None:
    first = _weighted(model)[0]
    rows = getattr(first, "input_dim", None)  # a layer of the user's own may do without
    if rows < tokens if rows else type(first).__module__.startswith(("keras.", "tf_keras.")):
        raise InputError(
            f"{origin} does not fit the data at its first layer, {first.name!r}: text comes as "
            f"token ids below {tokens}. Start it with Embedding({tokens}, ...)."
        )


def replace_head(model: Any, classes: int, seed: int) -> Any:
    """Gives the model a new head, unless it already has this number of classes."""
    if is_classifier(model, classes):
        return model
    keras, head = library_of(model), head_of(model)
    features = head.get_input_at(-1) if isinstance(head, keras.layers.Dense) else model.outputs[0]
    if features.shape.rank == 4:
        features = keras.layers.GlobalAveragePooling2D(name="pool_for_new_head")(features)
    features = keras.layers.Flatten(name="flatten_for_new_head")(features)
    start = keras.initializers.GlorotUniform(seed)
    logits = keras.layers.Dense(classes, kernel_initializer=start, name="new_head")(features)
    return keras.Model(model.inputs[0], logits)


def is_classifier(model: Any, classes: int) -> bool:
    return tuple(model.outputs[0].shape[1:]) == (classes,)


def usual_pixels(model: Any) -> Pixels:
    """A model that rescales before its first weights expects raw pixels."""
    early = itertools.takewhile(lambda layer: not layer.trainable_weights, all_layers(model)[1:])
    scales = any(type(layer).__name__ in ("Rescaling", "Normalization") for layer in early)
    return "raw" if scales else "unit"


def copy_weights(source: Any, target: Any, origin: object) -> None:
    """Copies the weights of `source` into `target`, layer by layer."""
    require_same_layers(target, source, origin, "the model", "Pass a --model like it, or none.")
    for theirs, ours in zip(_weighted(source), _weighted(target), strict=True):
        for value, variable in zip(own_weights(theirs), own_weights(ours), strict=True):
            variable.assign(value.numpy())


def require_same_layers(model: Any, other: Any, origin: object, what: str, advice: str) -> None:
    """`origin` is where `other` came from, and `what` stands for `model` in the message."""

    def shapes(layer: Any) -> Any:
        return layer and [tuple(weight.shape) for weight in own_weights(layer)]

    for ours, theirs in itertools.zip_longest(_weighted(model), _weighted(other)):
        if shapes(ours) != shapes(theirs):
            raise InputError(
                f"{origin} does not match {what} at the layer {(theirs or ours).name!r}: it has "
                f"{shapes(theirs) or 'nothing'}, and {what} {shapes(ours) or 'nothing'}. {advice}"
            )


def _weighted(model: Any) -> list[Any]:
    return [layer for layer in all_layers(model) if own_weights(layer)]
