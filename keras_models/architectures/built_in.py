"""The built-in architectures. Each is a function from encoded rows to features, [rows, width]."""

from typing import Any

from keras_models.architectures import applications, gpt, mlp_cnn, resnet, shufflenet, transformers
from keras_models.architectures.layers import Pixels, Plan

TAKING_A_TABLE = ("linear", "mlp")  # these put `Plan.table` before their own dense layers
_EXTRACTORS = {
    "linear": mlp_cnn.mlp,  # without hidden layers
    "mlp": mlp_cnn.mlp,
    "cnn": mlp_cnn.cnn,
    "bag": mlp_cnn.bag,
    **dict.fromkeys(resnet.BLOCKS, resnet.untrained),
    "mobilenetv2": applications.mobilenet,
    "vgg16": applications.vgg,
    "shufflenetv2": shufflenet.shufflenet,
    "vit": transformers.untrained_vit,
    "bert": transformers.untrained_bert,
    "gpt": gpt.untrained_gpt,
}


def extractor(x: Any, plan: Plan) -> Any:
    if plan.name.side:
        plan.require(x, "images")
        x = Pixels(plan.name.side)(x)
    return _EXTRACTORS[plan.name.base](x, plan)
