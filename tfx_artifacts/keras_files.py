"""Users' `.keras` files, loaded without running any code that they name."""

import contextlib
import io
import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_models.options import InputError

_CONTENTS = {"config.json", "metadata.json", "model.weights.h5"}  # no .npz: Keras would unpickle it
_ROOMS = ("layers", "initializers", "regularizers", "constraints", "mixed_precision")
_STRUCTURES = ("keras.src.engine.functional", "keras.src.engine.sequential")
_LAYER_GROUPS = {"keras": "_layer_checkpoint_dependencies", "tf_keras": "layers"}
_ADVICE = "Save it with Keras 2.14, as model.save('name.keras')."
_CODE = ("Lambda", "TFOpLambda", "__lambda__", "function")


def load(path: Path) -> Any:
    """Not `load_model`: once `tf_keras` is imported, that silently leaves the weights random."""
    config, weights = _read(path)
    for entry in _objects(config):
        module = str(entry.get("module") or "keras").removeprefix("tf_")
        public = module.split(".")[:2] in (["keras"], *(["keras", room] for room in _ROOMS))
        if entry["class_name"] in _CODE or not (public or module in _STRUCTURES):
            raise InputError(
                f"{path} has a {entry['class_name']}, which would run code. Use built-in layers."
            )
    try:
        model = keras.saving.deserialize_keras_object(config, safe_mode=True)
        library = type(model).__module__.partition(".")[0]
        with tempfile.NamedTemporaryFile(suffix=".weights.h5") as file:
            Path(file.name).write_bytes(_regrouped(weights, _LAYER_GROUPS[library]))
            model.load_weights(file.name)
    except Exception as error:  # Keras raises many kinds for one cause
        raise InputError(f"Keras can't load {path} ({type(error).__name__}). {_ADVICE}") from None
    return model


def save_like(original: Path, model: Any, path: Path) -> None:
    """Writes `original` again with the weights of `model`, and without its optimizer."""
    config, old = _read(original)
    with h5py.File(io.BytesIO(old)) as file:
        group = next((name for name in _LAYER_GROUPS.values() if name in file), "layers")
    with tempfile.NamedTemporaryFile(suffix=".weights.h5") as file:
        model.save_weights(file.name)
        weights = _regrouped(Path(file.name).read_bytes(), group)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", source.read("metadata.json"))
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("model.weights.h5", weights)


def _read(path: Path) -> tuple[dict[str, Any], bytes]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Pass a .keras file.")
    with (
        contextlib.suppress(zipfile.BadZipFile, ValueError, TypeError),
        zipfile.ZipFile(path) as archive,
    ):
        if set(archive.namelist()) == _CONTENTS:
            config = dict(json.loads(archive.read("config.json")))
            config.pop("compile_config", None)
            return config, archive.read("model.weights.h5")
    raise InputError(f"{path} is not a plain .keras file. {_ADVICE}")


def _regrouped(weights: bytes, group: str) -> bytes:
    """The same arrays, with the layers under the name that one of the two libraries expects."""
    copied = io.BytesIO()
    with h5py.File(io.BytesIO(weights)) as source, h5py.File(copied, "w") as target:

        def copy(name: str, item: Any) -> None:
            name = "/".join(
                group if part in _LAYER_GROUPS.values() else part for part in name.split("/")
            )
            if isinstance(item, h5py.Group):
                target.require_group(name)
            elif not item.external:  # which would name another file on this machine
                target[name] = item[()]

        source.visititems(copy)
    return copied.getvalue()


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _objects(child)
