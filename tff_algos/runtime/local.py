"""The in-process runtime: a client per core, each graph imported once, the cohort streamed."""

import contextlib
import os
import weakref
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime import interpreter, values
from tff_algos.runtime.contexts import Runtime
from tff_algos.runtime.scheduler import Scheduler


class LocalRuntime(Runtime):
    """Runs federated computations in this process. `workers` changes no bit of any result."""

    def __init__(self, workers: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0))
        # Clients are the unit of parallel work, so each op gets one thread. Once TensorFlow has
        # run an op this can't be set: rounds are then correct, but slower.
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
        self.workers = workers or cores
        self._scheduler = Scheduler(self.workers)
        self._compiled: dict[int, interpreter.Expression] = {}

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        function = self._compile(comp)({})
        signature = comp.type_signature
        cohort_sizes: set[int] = set()
        if signature.parameter is not None:
            arg = values.from_python(arg, signature.parameter, cohort_sizes)
        if len(cohort_sizes) > 1:
            raise ValueError(f"CLIENTS arguments differ in length: {sorted(cohort_sizes)}.")
        result = values.request(function(arg), signature.result, self.sink)
        self._scheduler.run(values.placed_in(result), max(cohort_sizes, default=0))
        return values.to_python(result, signature.result)

    def close(self) -> None:
        self._scheduler.close()

    def _compile(self, comp: tff.Computation) -> interpreter.Expression:
        key = id(comp)  # hashing a computation would serialise it on every call
        if key not in self._compiled:
            self._compiled[key] = interpreter.compile_tree(comp.to_building_block())
            weakref.finalize(comp, self._compiled.pop, key, None)
        return self._compiled[key]


def use_local_runtime(workers: int | None = None) -> None:
    """Runs every later TFF computation in process. Call it before building any Keras model."""
    tff.framework.set_default_context(LocalRuntime(workers))
