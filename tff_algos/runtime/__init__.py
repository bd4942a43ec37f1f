"""Executes TFF computations. It knows no method, and is the only user of `tff.framework`."""

from tff_algos.runtime.backend import Backend
from tff_algos.runtime.backends.ray_driver import RayRuntime
from tff_algos.runtime.blocks import Block, form_blocks, offer_blocks
from tff_algos.runtime.clients import (
    ClientHandle,
    ClientStore,
    ClientUnavailable,
    KeptAtSite,
    in_client_work,
)
from tff_algos.runtime.contexts import (
    ClusterError,
    current,
    installed,
    missing_clients,
    serving,
    stream,
    using,
)
from tff_algos.runtime.engine.declarations import Declaration, Route, declare
from tff_algos.runtime.engine.intrinsics import UnsupportedComputationError
from tff_algos.runtime.local import (
    Background,
    LocalRuntime,
    reading_ahead,
    server_map,
    use_local_runtime,
)
from tff_algos.runtime.reference import ReferenceRuntime
from tff_algos.runtime.registry import registered
from tff_algos.runtime.registry import registered as rebuildable  # noqa  # FORWARD

__all__ = [
    "Backend",
    "Background",
    "Block",
    "ClientHandle",
    "ClientStore",
    "ClientUnavailable",
    "ClusterError",
    "Declaration",
    "KeptAtSite",
    "LocalRuntime",
    "RayRuntime",
    "ReferenceRuntime",
    "Route",
    "UnsupportedComputationError",
    "current",
    "declare",
    "form_blocks",
    "in_client_work",
    "installed",
    "missing_clients",
    "offer_blocks",
    "reading_ahead",
    "registered",
    "server_map",
    "serving",
    "stream",
    "use_local_runtime",
    "using",
]
