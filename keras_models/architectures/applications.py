"""The architectures that `keras.applications` has. Both halve an image five times."""

import warnings
from typing import Any

import keras

from keras_models.architectures.layers import Pixels, Plan

_MIN_SIDE = 32


def mobilenet(x: Any, plan: Plan) -> Any:
    base, x = _base(keras.applications.MobileNetV2, x, alpha=plan.name.widths[0] / 100)
    for layer in base.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9  # the default, 0.999, needs thousands of steps
    return base.call(x)


def vgg(x: Any, plan: Plan) -> Any:
    base, x = _base(keras.applications.VGG16, x)
    for layer in base.layers:
        if isinstance(layer, keras.layers.Conv2D):  # with Glorot's initializer the signal dies out
            layer.kernel.assign(keras.initializers.HeNormal()(layer.kernel.shape))
    return keras.layers.Dense(plan.name.widths[0], "relu")(base.call(x))


def _base(application: Any, x: Any, **settings: float) -> tuple[keras.Model, Any]:
    x = Pixels(_MIN_SIDE)(x) if min(x.shape[1:3]) < _MIN_SIDE else x
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about images that have neither one channel nor three
        shape = tuple(x.shape[1:])
        base = application(
            input_shape=shape, include_top=False, weights=None, pooling="avg", **settings
        )
    return base, x
