"""Executes TFF computations. It knows no method, and is the only user of `tff.framework`."""

from tff_algos.runtime.backends.ray_cluster import RayRuntime
from tff_algos.runtime.backends.sites.screens import Screen, Screened
from tff_algos.runtime.blocks import Block, form_blocks, offer_blocks
from tff_algos.runtime.contexts import (
    ClientHandle,
    ClientStore,
    ClientUnavailable,
    ClusterError,
    KeptAtSite,
    current,
    in_client_work,
    installed,
    missing_clients,
    serving,
    stream,
    using,
)
from tff_algos.runtime.devices import bytes_per_worker, gpus, usual_workers
from tff_algos.runtime.engine.intrinsics import UnsupportedComputationError
from tff_algos.runtime.engine.placed import Declaration, Route, declare
from tff_algos.runtime.local import (
    Background,
    LocalRuntime,
    reading_ahead,
    server_map,
    use_local_runtime,
)
from tff_algos.runtime.reference import ReferenceRuntime
from tff_algos.runtime.registry import registered
