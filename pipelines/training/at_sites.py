"""TEMPORARY"""

import contextlib
import types
from typing import Any


@contextlib.contextmanager
def connected(dataset: Any, options: Any, run: None) -> Any:
    import importlib

    federation = importlib.import_module("pipelines.federated").open_federation(dataset.path)
    with federation.connected(options):
        yield types.SimpleNamespace(open=federation.clients)
