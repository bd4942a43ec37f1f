"""The `models` command: lists the named models and their sizes."""

from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.architectures.names import FAMILIES, HUB, PUBLISHED
from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.preprocessing.encoders import Encoder
from keras_models.preprocessing.windows import WindowEncoder
from pipelines.data.dataset import Dataset

_IMAGES = [{"input": "inputs", "type": "image", "shape": [32, 32, 3]}]
_TEXT = [{"input": "text", "type": "text"}]


def models(data: str | PathLike[str] | None = None) -> dict[str, Any]:
    """Lists the named models with their sizes. It downloads nothing.

    Args:
        data: A dataset's folder. If it is given, only the models that fit it are listed.

    Returns:
        The `built_in` and the `pretrained` models, and what their sizes are `sized_for`.
    """
    dataset = Dataset(Path(data)) if data else None
    classes = len(dataset.classes) if dataset else 10
    encoder = Encoder(dataset.features if dataset else _IMAGES)
    encoders = {} if dataset else {"text": Encoder(_TEXT), "next tokens": WindowEncoder(_TEXT)}
    if dataset and dataset.task.reads_windows:
        encoder = WindowEncoder(dataset.features)
    built_in = []
    for name, family in FAMILIES.items():
        spec: ModelSpec = encoders.get(family.takes, encoder).spec_of(name, classes)
        try:
            size = spec.build().count_params()
        except InputError:  # it does not fit
            continue
        usual = "-".join(map(str, (name, *family.usual)))
        built_in.append(
            {"name": name, "takes": family.takes, "parameters": size, "in_full": usual}
            | {"numbers": family.numbers}
        )
    fitting = {model["takes"] for model in built_in}
    return {
        "sized_for": str(data) if data else "10 classes, and 32×32×3 or 128 tokens",
        "built_in": built_in,
        "pretrained": [
            {"name": name, "takes": takes, "parameters": size, "in_full": HUB + repository}
            for name, (repository, takes, size) in PUBLISHED.items()
            if takes in fitting
        ],
    }
