"""ResNets (He et al. 2016). `keras.applications` has none below 50 layers. Layers have the names
that timm gives them."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_models.architectures.layers import Plan

BLOCKS = {  # in each stage
    "resnet8": (1, 1, 1),
    "resnet10": (1, 1, 1, 1),
    "resnet12": (2, 1, 1, 1),
    "resnet14": (1, 2, 2, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
}
SMALL_SIDE = 64  # an untrained model's first layer doesn't shrink images up to this size


def untrained(x: Any, plan: Plan) -> Any:
    small = min(x.shape[1:3]) <= SMALL_SIDE
    return resnet(x, plan, BLOCKS[plan.name.base], width=plan.name.widths[0], small=small)


def resnet(
    x: Any,
    plan: Plan,
    blocks: Sequence[int],
    *,
    width: int = 64,
    small: bool = False,
    bottleneck: bool = False,
) -> Any:
    size, stride = (3, 1) if small else (7, 2)
    x = keras.layers.ReLU()(plan.convolution(x, width, size, stride, "conv1", "bn1"))
    if not small:
        x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for stage, count in enumerate(blocks):
        for block in range(count):
            filters, stride = width << stage, 2 if stage and not block else 1
            path = (
                [(filters, 1, 1), (filters, 3, stride), (4 * filters, 1, 1)]
                if bottleneck
                else [(filters, 3, stride), (filters, 3, 1)]
            )
            x = _block(x, plan, path, stride, f"layer{stage + 1}.{block}")
    return keras.layers.GlobalAveragePooling2D()(x)


def _block(x: Any, plan: Plan, path: list[tuple[int, int, int]], stride: int, name: str) -> Any:
    """`path` has each convolution's filters, size and stride."""
    y = x
    for at, shape in enumerate(path, 1):
        y = plan.convolution(y, *shape, f"{name}.conv{at}", f"{name}.bn{at}")
        y = y if at == len(path) else keras.layers.ReLU()(y)
    if stride > 1 or x.shape[-1] != y.shape[-1]:
        names = (f"{name}.downsample.{at}" for at in (0, 1))
        x = plan.convolution(x, y.shape[-1], 1, stride, *names)
    return keras.layers.ReLU()(keras.layers.Add()([x, y]))
