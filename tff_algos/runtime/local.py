"""The in-process runtime: a client per core, each graph imported once, the cohort streamed."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.backends.threads import Threads
from tff_algos.runtime.contexts import Runtime
from tff_algos.runtime.engine import interpreter, passes, values
from tff_algos.runtime.engine.passes import ClientValues, Pass, Totals
from tff_algos.runtime.engine.placed import Placed


class LocalRuntime(Runtime):
    """Runs federated computations in this process. `workers` changes no bit of any result."""

    def __init__(self, workers: int | None = None) -> None:
        one_thread_for_each_op()
        self.threads = Threads(workers or len(os.sched_getaffinity(0)))
        self._compiled: dict[int, interpreter.Expression] = {}

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        function, signature = self._compile(comp)({}), comp.type_signature
        sizes: set[int] = set()
        given = signature.parameter is not None
        argument = values.from_python(arg, signature.parameter, sizes) if given else None
        if len(sizes) > 1:
            raise ValueError(f"CLIENTS arguments differ in length: {sorted(sizes)}.")
        result = values.request(function(argument), signature.result, self.sink)
        nodes = passes.upstream(values.placed_in(result))
        passes.compute(nodes, self._runner(comp, arg, nodes, max(sizes, default=0)))
        return values.to_python(result, signature.result)

    def close(self) -> None:
        self.threads.close()

    def _runner(
        self, comp: tff.Computation, arg: Any, nodes: list[Placed], cohort_size: int
    ) -> Callable[[Pass], Totals | None]:
        """What runs this call's passes."""
        carried: dict[int, ClientValues] = {}
        return lambda work: self.threads.run(work, cohort_size, carried)

    def _compile(self, comp: tff.Computation) -> interpreter.Expression:
        key = id(comp)  # hashing a computation would serialise it on every call
        if key not in self._compiled:
            self._compiled[key] = interpreter.compile_tree(comp.to_building_block())
            weakref.finalize(comp, self._compiled.pop, key, None)
        return self._compiled[key]


def one_thread_for_each_op() -> None:
    """Clients are the unit of parallel work. Once TensorFlow has run an op this can't be set:
    rounds are then correct, but slower."""
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(1)


def use_local_runtime(workers: int | None = None) -> None:
    """Runs every later TFF computation in process. Call it before building any Keras model."""
    tff.framework.set_default_context(LocalRuntime(workers))
