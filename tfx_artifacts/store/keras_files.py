"""Reads users' `.keras` and `.h5` files without running any code that they name."""

import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras

from keras_models.base.errors import InputError
from keras_models.core.topology import library_of
from keras_models.importing import keras3, keras_config

_CONTENTS = {"config.json", "metadata.json", "model.weights.h5"}  # no .npz: Keras would unpickle it
_LAYER_GROUPS = {"keras": "_layer_checkpoint_dependencies", "tf_keras": "layers"}


class KerasFile(NamedTuple):
    model: keras.Model
    config: dict[str, Any]  # in Keras 2.14's format, whatever the file's was
    was_compiled: bool


def load(path: Path) -> keras.Model:
    return read(path).model


def read(path: Path) -> KerasFile:
    """Keras's `load_model` would leave the weights random once `tf_keras` is imported."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Pass a .keras or .h5 file.")
    try:
        # Before 2.13, Keras wrote HDF5 also under the name .keras.
        return _read_hdf5(path) if h5py.is_hdf5(path) else _read_archive(path)
    except InputError:
        raise
    except Exception as error:  # Keras raises many kinds for one cause
        raise keras_config.unloadable(path, error) from None


def save_like(original: Path, model: keras.Model, path: Path) -> None:
    """Writes `original` again as a `.keras` file of Keras 2, with the weights of `model` and
    without its optimizer. A file of `tf_keras` stays one."""
    metadata, group = {"keras_version": keras.__version__}, _LAYER_GROUPS["keras"]
    if not h5py.is_hdf5(original):
        stored, _, old = _unzip(original)
        if not _is_keras_3(stored):
            with h5py.File(io.BytesIO(old)) as file:
                metadata, group = stored, group if group in file else "layers"
    _zip(model, read(original).config, metadata, group, path)


def save(model: keras.Model, config: dict[str, Any], path: Path, notes: dict[str, Any]) -> None:
    """Writes a `.keras` file for the model's own library, with `notes` in its metadata."""
    library = library_of(model)
    metadata = {"keras_version": library.__version__, **notes}
    _zip(model, config, metadata, _LAYER_GROUPS[library.__name__], path)


def _zip(
    model: keras.Model, config: dict[str, Any], metadata: dict[str, Any], group: str, path: Path
) -> None:
    with tempfile.NamedTemporaryFile(suffix=".weights.h5") as file:
        model.save_weights(file.name)
        weights = _copy_hdf5(Path(file.name).read_bytes(), group)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps(metadata))
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("model.weights.h5", weights)


def _read_archive(path: Path) -> KerasFile:
    metadata, config, weights = _unzip(path)
    compiled = bool(config.pop("compile_config", None))
    if not _is_keras_3(metadata):
        model = keras_config.from_config(config, path)
        _load_weights(model, _copy_hdf5(weights, _LAYER_GROUPS["keras"]), ".weights.h5")
        return KerasFile(model, config, compiled)
    converter = keras3.Converter(path)
    model = converter.build(config)
    places = dict(converter.weight_paths(model))
    with h5py.File(io.BytesIO(_copy_hdf5(weights))) as file:
        found = {id(variable): file[name][()] for name, variable in places.items() if name in file}
    if missing := [one.name for one in model.weights if id(one) not in found]:
        raise InputError(f"{path} is from Keras 3, and {missing[0]} is not in it. {keras3.ADVICE}")
    model.set_weights([found[id(variable)] for variable in model.weights])
    return KerasFile(model, keras_config.to_config(model), compiled)


def _read_hdf5(path: Path) -> KerasFile:
    content = _copy_hdf5(path.read_bytes())
    with h5py.File(io.BytesIO(content)) as file:
        metadata = dict(file.attrs)
    if "model_config" not in metadata:
        raise InputError(f"{path} holds no model, perhaps only weights. {keras_config.ADVICE}")
    config = json.loads(metadata["model_config"])
    if _is_keras_3(metadata):
        model = keras3.Converter(path).build(config)
    else:
        model = keras_config.from_hdf5_config(config, path)
    _load_weights(model, content, ".h5")
    return KerasFile(model, keras_config.to_config(model), "training_config" in metadata)


def _is_keras_3(metadata: dict[str, Any]) -> bool:
    return str(metadata.get("keras_version")).startswith("3.")


def _unzip(path: Path) -> tuple[dict[str, Any], dict[str, Any], bytes]:
    """Returns a `.keras` file's metadata, config and weights."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if set(archive.namelist()) == _CONTENTS:
                metadata, config = (archive.read(f"{one}.json") for one in ("metadata", "config"))
                return json.loads(metadata), json.loads(config), archive.read("model.weights.h5")
    raise InputError(f"{path} is not a plain .keras or .h5 file. {keras_config.ADVICE}")


def _load_weights(model: keras.Model, content: bytes, suffix: str) -> None:
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        Path(file.name).write_bytes(content)
        model.load_weights(file.name)


def _copy_hdf5(content: bytes, layers: str | None = None) -> bytes:
    """Copies an HDF5 file without the links and arrays that name other files on this machine.
    `layers` is a new name for the group that `keras` and `tf_keras` name differently."""
    copied = io.BytesIO()
    with h5py.File(io.BytesIO(content)) as source, h5py.File(copied, "w") as target:

        def copy(name: str, item: h5py.HLObject) -> None:
            parts = name.split("/")
            name = "/".join(layers if layers and p in _LAYER_GROUPS.values() else p for p in parts)
            if isinstance(item, h5py.Group):
                target.require_group(name).attrs.update(item.attrs)
            elif not item.external and not item.is_virtual:
                target[name] = item[()]

        target.attrs.update(source.attrs)
        source.visititems(copy)
    return copied.getvalue()
