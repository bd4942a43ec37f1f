"""Users' `.keras` files, loaded without running any code that they name."""

import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_models.options import InputError

_CONTENTS = {"config.json", "metadata.json", "model.weights.h5"}  # no .npz: Keras would unpickle it
_ROOMS = ("layers", "initializers", "regularizers", "constraints", "mixed_precision")
_STRUCTURES = ("keras.src.engine.functional", "keras.src.engine.sequential")
_CODE = ("Lambda", "TFOpLambda", "__lambda__", "function")


def load(path: Path) -> keras.Model:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Pass a .keras file.")
    advice = "Save it with Keras 2.14, as model.save('name.keras')."
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
            plain = path.suffix == ".keras" and set(archive.namelist()) == _CONTENTS
    except (zipfile.BadZipFile, KeyError, ValueError):
        plain = False
    if not plain:
        raise InputError(f"{path} is not a plain .keras file. {advice}")
    config.pop("compile_config", None)
    for entry in _objects(config):
        module = str(entry.get("module") or "keras").removeprefix("tf_")
        public = module.split(".")[:2] in (["keras"], *(["keras", room] for room in _ROOMS))
        if entry["class_name"] in _CODE or not (public or module in _STRUCTURES):
            raise InputError(
                f"{path} has a {entry['class_name']}, which would run code. Use built-in layers."
            )
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises many kinds for one cause
        raise InputError(f"Keras can't load {path} ({type(error).__name__}). {advice}") from None


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _objects(child)


def save(model: keras.Model, path: Path) -> None:
    """Whatever `path` ends in, such as a draft's name."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        model.save(Path(folder) / "model.keras")
        (Path(folder) / "model.keras").rename(path)
