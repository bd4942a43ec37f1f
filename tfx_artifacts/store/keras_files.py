"""Reads users' `.keras` and `.h5` files without running any code that they name."""

import contextlib
import io
import json
import logging
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import h5py
import keras

from keras_models.base.errors import InputError
from keras_models.core.topology import library_of, named_library
from keras_models.importing import keras_config

_log = logging.getLogger("fedweave")
SITES = "fedweave_sites"  # a key of a file's notes
_CONTENTS = {"config.json", "metadata.json", "model.weights.h5"}  # no .npz: Keras would unpickle it
_LAYERS, _OLD_LAYERS = "layers", "_layer_checkpoint_dependencies"  # a group, and its name in 2.14


class KerasFile(NamedTuple):
    model: keras.Model  # of `keras` or of `tf_keras`, as the file's Keras was version 3 or 2
    config: dict[str, Any]
    was_compiled: bool


def load(path: Path) -> keras.Model:
    return read(path).model


def read(path: Path) -> KerasFile:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Pass a .keras or .h5 file.")
    try:
        # Before 2.13, Keras wrote HDF5 also under the name .keras.
        return _read_hdf5(path) if h5py.is_hdf5(path) else _read_archive(path)
    except InputError:
        raise
    except Exception as error:  # Keras raises many kinds for one cause
        raise keras_config.unloadable(path, error) from None


def notes_of(path: Path) -> dict[str, Any]:
    """Returns the metadata of a `.keras` file, which has the `notes` that it was saved with."""
    return _unzip(path)[0] if path.is_file() and zipfile.is_zipfile(path) else {}


def sites_of(path: Path) -> list[str]:
    """Returns the real sites whose rows the model in a file has learnt from, as its notes say."""
    sites = notes_of(path).get(SITES)
    return [*map(str, sites)] if isinstance(sites, list) else []


def save(model: keras.Model, config: dict[str, Any], path: Path, notes: dict[str, Any]) -> None:
    """Writes a `.keras` file for the model's own library, with `notes` in its metadata."""
    library = library_of(model)
    if library is not keras:
        _log.info("The model is one of Keras 2, so load the file with tf_keras, not with keras.")
    with (
        tempfile.NamedTemporaryFile(suffix=".weights.h5") as file,
        zipfile.ZipFile(path, "w") as archive,
    ):
        model.save_weights(file.name)
        archive.writestr(
            "metadata.json", json.dumps({"keras_version": library.__version__, **notes})
        )
        archive.writestr("config.json", json.dumps(config))
        archive.write(file.name, "model.weights.h5")


def save_like(original: Path, model: keras.Model, path: Path, sites: list[str]) -> None:
    """Writes `original` again as a `.keras` file, with the weights of `model` and no optimizer.
    Those weights have learnt from these `sites`."""
    metadata = {} if h5py.is_hdf5(original) else _unzip(original)[0]
    metadata.pop("keras_version", None)
    save(model, read(original).config, path, metadata | ({SITES: sites} if sites else {}))


def _read_archive(path: Path) -> KerasFile:
    metadata, config, weights = _unzip(path)
    compiled = bool(config.pop("compile_config", None))
    model = keras_config.from_config(config, _library(metadata), path)
    with _copy_of_hdf5(weights, ".weights.h5") as name:
        model.load_weights(name)
    return KerasFile(model, config, compiled)


def _read_hdf5(path: Path) -> KerasFile:
    with _copy_of_hdf5(path.read_bytes(), ".h5") as name:
        with h5py.File(name, "r+") as file:
            metadata = dict(file.attrs)
            if "model_config" not in metadata:
                advice = keras_config.ADVICE
                raise InputError(f"{path} holds no model, perhaps only weights. {advice}")
            config, library = json.loads(metadata["model_config"]), _library(metadata)
            keras_config.require_built_in(config, path)
            operations = keras_config.name_operations(config) if library is keras else {}
            file.attrs["model_config"] = json.dumps(config)
        model = library.models.load_model(name, operations, compile=False)
    return KerasFile(model, keras_config.to_config(model), "training_config" in metadata)


def _library(metadata: dict[str, Any]) -> ModuleType:
    is_keras_3 = str(metadata.get("keras_version")).startswith("3.")
    return named_library("keras" if is_keras_3 else "tf_keras")


def _unzip(path: Path) -> tuple[dict[str, Any], dict[str, Any], bytes]:
    """Returns a `.keras` file's metadata, config and weights."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if set(archive.namelist()) == _CONTENTS:
                metadata, config = (archive.read(f"{name}.json") for name in ("metadata", "config"))
                return json.loads(metadata), json.loads(config), archive.read("model.weights.h5")
    raise InputError(f"{path} is not a plain .keras or .h5 file. {keras_config.ADVICE}")


@contextlib.contextmanager
def _copy_of_hdf5(content: bytes, suffix: str) -> Iterator[str]:
    """Yields the path of a temporary copy, without the links and arrays that name other files."""

    def copy(name: str, item: h5py.HLObject) -> None:
        name = name.replace(_OLD_LAYERS, _LAYERS)
        if isinstance(item, h5py.Group):
            target.require_group(name).attrs.update(item.attrs)
        elif not item.external and not item.is_virtual:
            target[name] = item[()]

    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        with h5py.File(io.BytesIO(content)) as source, h5py.File(file.name, "w") as target:
            target.attrs.update(source.attrs)
            source.visititems(copy)
        yield file.name
