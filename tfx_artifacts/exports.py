"""Exports on disk: `MODEL/<integer version>/` holds a SavedModel, as TF Serving expects."""

from pathlib import Path
from typing import Any

from keras_models.options import InputError
from tfx_artifacts import folders

_EXTRA = "assets.extra"  # TensorFlow leaves this folder of a SavedModel to its maker


def versions(model: Path) -> list[Path]:
    """The exports in `model`, oldest first."""
    found = [path for path in model.glob("[0-9]*") if path.name.isdecimal() and is_export(path)]
    return sorted(found, key=lambda path: int(path.name))


def is_export(folder: Path) -> bool:
    return folders.kind_of(folder / _EXTRA) == "export"


def next_version(model: Path) -> Path:
    existing = versions(model)
    if not existing:
        folders.require_vacant(model)
    taken = [int(path.name) for path in model.glob("[0-9]*") if path.name.isdecimal()]
    return model / str(max(taken, default=0) + 1)


def write(servable: Any, version: Path, description: dict[str, Any]) -> None:
    import tensorflow as tf

    with folders.new_folder(version) as draft:
        tf.saved_model.save(servable, str(draft), dict(servable.functions))
        (draft / _EXTRA).mkdir()
        signatures = sorted(servable.functions)
        folders.write_manifest(draft / _EXTRA, "export", {**description, "signatures": signatures})


class Export:
    """One version: the one named, or else the highest in the folder."""

    def __init__(self, path: Path) -> None:
        found = [path] if is_export(path) else versions(path)
        if not found:
            state = "holds no export" if path.exists() else "does not exist"
            raise InputError(f"{path} {state}. Pass a folder that `fedweave export` wrote.")
        self.path = found[-1]
        self.manifest = folders.read_manifest(self.path / _EXTRA, "export")

    def load(self) -> Any:
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        from keras_models.eager import repair_eager_mode

        repair_eager_mode()
        try:
            return tf.saved_model.load(str(self.path))
        except (OSError, RuntimeError, IndexError, DecodeError, tf.errors.OpError):
            raise folders.damaged(self.path) from None
