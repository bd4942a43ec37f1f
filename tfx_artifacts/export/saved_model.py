"""Exports on disk: `MODEL/<integer version>/` holds a SavedModel, as TF Serving expects."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from tfx_artifacts.store import folders, upgrade

EXTRA = "assets.extra"  # TensorFlow leaves this folder of a SavedModel to its maker
MODEL_CARD = f"{EXTRA}/model_card.md"
REBUILD = f"{EXTRA}/rebuild.json"  # for real sites, which accept no graph
TFLITE = f"{EXTRA}/model.tflite"
LINEAGE = "lineage.sqlite"  # beside the versions, so that it never leaves with one
ROLLED_BACK = "rolled_back"  # likewise
_CONTENT = ("saved_model.pb", "variables/*", "assets/*", f"{EXTRA}/*")
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def numbered(model: Path) -> list[Path]:
    """All that a server takes for a version, whole or not, oldest first."""
    found = [path for path in model.glob("[0-9]*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def versions(model: Path) -> list[Path]:
    """The exports in `model`, oldest first."""
    return [path for path in numbered(model) if is_export(path)]


def is_export(folder: Path) -> bool:
    return folders.kind_of(folder / EXTRA) == "export"


def next_version(model: Path, flag: str = "--out") -> Path:
    """A number is not used again after a rollback."""
    if is_export(model):
        raise InputError(f"{model} is one version. Pass the folder above it for {flag}.")
    if not versions(model) and not (model / LINEAGE).exists():
        folders.require_empty(model, f"Choose another {flag}, or remove it.")
    taken = [int(path.name) for path in (*numbered(model), *numbered(model / ROLLED_BACK))]
    return model / str(max(taken, default=0) + 1)


def content_files(version: Path) -> list[Path]:
    """What `export` wrote, without the records that blessing and pushing add."""
    return sorted(path for pattern in _CONTENT for path in version.glob(pattern) if path.is_file())


def save(servable: Any, folder: Path, description: dict[str, Any]) -> None:
    """Fills `folder` with the SavedModel, its warm-up requests and its manifest."""
    import tensorflow as tf

    from tfx_artifacts.export import warmup

    _require_standard_ops(servable.functions)
    with _as_os_errors(folder):
        tf.saved_model.save(servable, str(folder), dict(servable.functions))
        warmup.write(servable.functions, folder)
    signatures = sorted(servable.functions)
    graph = folders.checksums(folder, [folder / "saved_model.pb"])  # its variables have their own
    manifest = {**description, "signatures": signatures, "sha256": graph}
    folders.write_manifest(folder / EXTRA, "export", manifest)


@contextlib.contextmanager
def _as_os_errors(folder: Path) -> Iterator[None]:
    """TensorFlow reports a failed write as an OpError that ends with the system's own message."""
    import tensorflow as tf

    try:
        yield
    except tf.errors.OpError as error:
        for number in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
            errno.EACCES,
            errno.EROFS,
            errno.EIO,
        ):
            if f"; {os.strerror(number)}" in error.message:
                raise OSError(number, os.strerror(number), str(folder)) from None
        raise


def _require_standard_ops(functions: dict[str, Any]) -> None:
    for function in functions.values():
        graph = function.graph.as_graph_def()
        nodes = [*graph.node, *(node for own in graph.library.function for node in own.node_def)]
        if found := {node.op for node in nodes} & _PYTHON_OPS:
            raise InputError(
                f"The model calls Python ({found.pop()}), which a SavedModel can't hold. "
                "Write that step in TensorFlow ops."
            )


class Export:
    """One version: the one named, or else the highest in the folder."""

    def __init__(self, path: Path) -> None:
        # One whose manifest is damaged must not be passed over for an older one.
        found = [
            one for one in (*numbered(path), path) if (one / EXTRA / folders.MANIFEST).exists()
        ]
        if not found:
            state = "holds no export" if path.exists() else "does not exist"
            raise InputError(f"{path} {state}. Pass a folder that `fedweave export` wrote.")
        self.path = found[-1]
        self.manifest = folders.read_manifest(self.path / EXTRA, "export")

    @functools.cached_property
    def digest(self) -> str:
        """Of the content. It ties a blessing, a pushed copy and their lineage to these bytes."""
        return folders.sha256_of_json(folders.checksums(self.path, content_files(self.path)))

    def read_rebuild(self) -> dict[str, Any]:
        """Returns what a real site needs, beside the weights, to build the model itself."""
        return upgrade.upgraded_rebuild(folders.read_json(self.path / REBUILD))

    def load(self) -> Any:
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        from keras_models.core.tensorflow_compat import repair_eager_mode

        repair_eager_mode()
        folders.require_intact(self.path, self.manifest["sha256"])
        try:
            return tf.saved_model.load(str(self.path))
        except (OSError, RuntimeError, IndexError, DecodeError, tf.errors.OpError):
            raise folders.damaged(self.path) from None
