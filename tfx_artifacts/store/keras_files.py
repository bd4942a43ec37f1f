"""Users' `.keras` files, loaded without running any code that they name."""

import contextlib
import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py

from keras_models.base.errors import InputError
from keras_models.importing import keras_config

_CONTENTS = {"config.json", "metadata.json", "model.weights.h5"}  # no .npz: Keras would unpickle it
_LAYER_GROUPS = {"keras": "_layer_checkpoint_dependencies", "tf_keras": "layers"}


def load(path: Path) -> Any:
    """Loads a model. Keras's `load_model` leaves the weights random once `tf_keras` is imported."""
    config, weights = _read(path)
    model = keras_config.from_config(config, path)
    try:
        library = type(model).__module__.partition(".")[0]
        with tempfile.NamedTemporaryFile(suffix=".weights.h5") as file:
            Path(file.name).write_bytes(_regrouped(weights, _LAYER_GROUPS[library]))
            model.load_weights(file.name)
    except Exception as error:  # Keras raises many kinds for one cause
        raise keras_config.unloadable(path, error) from None
    return model


def read_config(path: Path) -> dict[str, Any]:
    return _read(path)[0]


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
    raise InputError(f"{path} is not a plain .keras file. {keras_config.ADVICE}")


def _regrouped(weights: bytes, group: str) -> bytes:
    """Renames the HDF5 group of the layers, which `keras` and `tf_keras` name differently."""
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
