"""The file in which a routed run records what its clients are like."""

from keras_models.experts.known_clients import KnownClients
from pipelines.runs.run import Run
from tfx_artifacts.store import arrays, folders

_FILE = "known_clients.npz"


def save_known_clients(run: Run, known: KnownClients) -> None:
    with folders.new_file(run.path / _FILE) as draft:
        arrays.save(draft, known)


def load_known_clients(run: Run) -> KnownClients | None:
    """Returns None for a run that is unfinished, hides its clients, or has no gate."""
    path = run.path / _FILE
    return arrays.load(path, KnownClients._make(KnownClients._fields)) if path.exists() else None
