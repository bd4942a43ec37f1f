"""A run's fitted adaptations. Each is named by the weights that it was fitted to."""

from pathlib import Path
from typing import Any

from tfx_artifacts.store import arrays, folders

_FOLDER = "adaptations"
Fitted = tuple[Any, dict[str, Any]]  # an `Adaptation`, and the report of how it was chosen


def load_adaptation(run: Path, model: Any, like: Any) -> Fitted | None:
    folder = _folder(run, model)
    if not folder.exists():
        return None
    manifest = folders.read_manifest(folder, "adaptation")
    folders.require_intact(folder, manifest["sha256"])
    return arrays.load(folder / "adaptation.npz", like), manifest["report"]


def save_adaptation(run: Path, model: Any, fitted: Fitted) -> None:
    folders.remove_drafts(run / _FOLDER)
    with folders.new_folder(_folder(run, model)) as draft:
        arrays.save(draft / "adaptation.npz", fitted[0])
        checksums = folders.checksums(draft, draft.iterdir())
        folders.write_manifest(draft, "adaptation", {"sha256": checksums, "report": fitted[1]})


def _folder(run: Path, model: Any) -> Path:
    return run / _FOLDER / arrays.sha256(model)[:16]
