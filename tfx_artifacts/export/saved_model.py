"""Reads exports. `MODEL/<integer version>/` holds a SavedModel, as TF Serving expects."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_models.base.errors import InputError
from tfx_artifacts.store import folders, upgrade

if TYPE_CHECKING:  # reports read exports without TensorFlow
    from tfx_artifacts.export.session import Session

EXTRA = "assets.extra"  # TensorFlow leaves this folder of a SavedModel to its maker
MODEL_CARD = f"{EXTRA}/model_card.md"
REBUILD = f"{EXTRA}/rebuild.json"  # for real sites, which accept no graph
TFLITE = f"{EXTRA}/model.tflite"
WARMUP = f"{EXTRA}/tf_serving_warmup_requests"
LINEAGE = "lineage.sqlite"  # beside the versions, so that it never leaves with one
ROLLED_BACK = "rolled_back"  # likewise
PER_CLIENT_SIGNATURES = ("route", "route_within_budget", "is_familiar")  # one answer for all rows
_CONTENT = ("saved_model.pb", "variables/*", "assets/*", f"{EXTRA}/*")


def numbered(model: Path) -> list[Path]:
    """Lists every folder that a server would take for a version, whole or not, oldest first."""
    paths = [path for path in model.glob("[0-9]*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: int(path.name))


def versions(model: Path) -> list[Path]:
    """Lists the exports in `model`, oldest first."""
    return [path for path in numbered(model) if is_export(path)]


def is_export(folder: Path) -> bool:
    return folders.kind_of(folder / EXTRA) == "export"


def next_version(model: Path, flag: str = "--out") -> Path:
    """Returns the folder for the next version. A number that was rolled back is not used again."""
    if is_export(model):
        raise InputError(f"{model} is one version. Pass the folder above it for {flag}.")
    if not versions(model) and not (model / LINEAGE).exists():
        folders.require_empty(model, f"Choose another {flag}, or remove it.")
    taken = [int(path.name) for path in (*numbered(model), *numbered(model / ROLLED_BACK))]
    return model / str(max(taken, default=0) + 1)


def content_files(version: Path) -> list[Path]:
    """Lists the files that `export` wrote, without the records that blessing and pushing add."""
    return sorted(path for pattern in _CONTENT for path in version.glob(pattern) if path.is_file())


def warmup_requests(version: Path) -> Iterator[Any]:
    """Yields the `PredictRequest`s with which a server warms an export up."""
    import tensorflow as tf
    from tensorflow_serving.apis import prediction_log_pb2

    if (version / WARMUP).exists():
        for record in tf.data.TFRecordDataset(str(version / WARMUP)).as_numpy_iterator():
            yield prediction_log_pb2.PredictionLog.FromString(record).predict_log.request


class Export:
    """One version of a model: the one at `path`, or else the highest in that folder."""

    def __init__(self, path: Path) -> None:
        # A version whose manifest is damaged must not be passed over for an older one.
        candidates = (*numbered(path), path)
        exports = [folder for folder in candidates if (folder / EXTRA / folders.MANIFEST).exists()]
        if not exports:
            state = "holds no export" if path.exists() else "does not exist"
            raise InputError(f"{path} {state}. Pass a folder that `fedweave export` wrote.")
        self.path = exports[-1]
        self.manifest = folders.read_manifest(self.path / EXTRA, "export")

    @functools.cached_property
    def digest(self) -> str:
        """Hashes the content, to tie a blessing, a pushed copy and their lineage to these bytes."""
        return folders.sha256_of_json(folders.checksums(self.path, content_files(self.path)))

    def read_rebuild(self) -> dict[str, Any]:
        """Returns what a real site needs, beside the weights, to build the model itself."""
        folders.require_intact(self.path, self.manifest["sha256"])
        return upgrade.upgraded_rebuild(folders.read_json(self.path / REBUILD))

    def is_familiar(self, session: "Session", inputs: Mapping[str, Any]) -> bool:
        """Says whether a client is like any that the gate was trained on.

        Args:
            session: What `session` returned.
            inputs: The client's rows, by input name.

        Returns:
            The model's answer, or True if it can't tell.
        """
        if not self.manifest["familiarity"]:
            return True
        name, output = self.manifest["familiarity"]
        can_tell = output in session.definitions[name].outputs
        return not can_tell or bool(session.run(name, inputs)[output].any())

    def session(self) -> "Session":
        """Checks the files, and loads the signatures, which is quicker than `load`."""
        from tfx_artifacts.export.session import Session

        with self._loading():
            return Session(self.path)

    def load(self) -> Any:
        """Checks the files, and loads the SavedModel as an object, with its `weights`."""
        import tensorflow as tf

        with self._loading():
            return tf.saved_model.load(str(self.path))

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        from keras_models.core.tensorflow_compat import repair_eager_mode

        repair_eager_mode()
        folders.require_intact(self.path, self.manifest["sha256"])
        try:
            yield
        except (OSError, RuntimeError, IndexError, ValueError, DecodeError, tf.errors.OpError):
            raise folders.damaged(self.path) from None
