"""Executes TFF computations. It knows no method, and is the only user of `tff.framework`."""

from tff_algos.runtime.backends.ray_driver import RayRuntime
from tff_algos.runtime.contexts import ClusterError, current, stream, using
from tff_algos.runtime.engine.intrinsics import UnsupportedComputationError
from tff_algos.runtime.local import LocalRuntime, use_local_runtime
from tff_algos.runtime.reference import ReferenceRuntime

__all__ = [
    "ClusterError",
    "LocalRuntime",
    "RayRuntime",
    "ReferenceRuntime",
    "UnsupportedComputationError",
    "current",
    "stream",
    "use_local_runtime",
    "using",
]
