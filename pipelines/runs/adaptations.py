"""A run's fitted adaptations. Each is named by the weights that it was fitted to."""

from pathlib import Path
from typing import Any, NamedTuple

from tfx_artifacts.store import arrays, folders

_FOLDER = "adaptations"


class Fitted(NamedTuple):
    adaptation: Any
    report: dict[str, Any]  # how it was chosen


def load_adaptation(run: Path, model: Any, like: Any) -> Fitted | None:
    """Returns what was fitted to the weights `model`, in the structure of `like`, or None."""
    folder = _folder(run, model)
    if not folder.exists():
        return None
    manifest = folders.read_manifest(folder, "adaptation")
    folders.require_intact(folder, manifest["sha256"])
    return Fitted(arrays.load(folder / "adaptation.npz", like), manifest["report"])


def save_adaptation(run: Path, model: Any, fitted: Fitted) -> None:
    """Keeps what was fitted to the weights `model` in the run."""
    folders.remove_drafts(run / _FOLDER)
    with folders.new_folder(_folder(run, model)) as draft:
        arrays.save(draft / "adaptation.npz", fitted.adaptation)
        checksums = folders.checksums(draft, draft.iterdir())
        folders.write_manifest(draft, "adaptation", {"sha256": checksums, "report": fitted.report})


def _folder(run: Path, model: Any) -> Path:
    return run / _FOLDER / arrays.sha256(model)[:16]
