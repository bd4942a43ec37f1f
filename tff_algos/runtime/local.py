"""The in-process runtime, which streams the cohort through one thread for each core."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.backend import Backend, Call, Threads
from tff_algos.runtime.blocks import run_in_blocks
from tff_algos.runtime.contexts import (
    CallOptions,
    ClientHandle,
    Runtime,
    client_work,
    current,
    current_options,
    installed,
)
from tff_algos.runtime.devices import usual_workers
from tff_algos.runtime.engine import interpreter, passes, values


class LocalRuntime(Runtime):
    """Runs federated computations in this process. Results do not depend on `workers`."""

    def __init__(self, workers: int | None = None) -> None:
        # Clients are the unit of parallel work, so each op gets one thread. That can't be set once
        # TensorFlow has run an op. Rounds are then correct, but slower.
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
        self._threads = Threads(workers or usual_workers())
        self._reader = futures.ThreadPoolExecutor(1, thread_name_prefix="fedweave-reader")
        self._compiled: dict[int, interpreter.Expression] = {}

    def spread_over(self, devices: Sequence[str]) -> None:
        """Gives each thread one of these TensorFlow devices for its clients, in turn."""
        self.devices = self._threads.devices = tuple(devices)

    def run(self, computation: tff.Computation, argument: object, options: CallOptions) -> Any:
        result = None
        if not isinstance(options.store, Backend):  # a site runs its own
            result = run_in_blocks(computation, argument, options, self._run)
        return self._run(computation, argument, options) if result is None else result

    def _run(self, computation: tff.Computation, argument: object, options: CallOptions) -> Any:
        function, signature = self._compile(computation)({}), computation.type_signature
        converted, sizes = None, set[int]()
        if signature.parameter is not None:
            converted = values.from_python(argument, signature.parameter, sizes)
        if len(sizes) > 1:
            raise ValueError(f"CLIENTS arguments differ in length: {sorted(sizes)}.")
        result = values.gather(function(converted), signature.result, options.sink)
        nodes = passes.upstream(values.placed_in(result))
        call = Call(computation, argument, options, nodes, max(sizes, default=0))

        def run_pass(work: passes.Pass) -> passes.Totals:
            if not call.cohort_size:
                return [None] * len(work.reductions)
            totals, missing = self._backend(options).run_pass(call, work)
            call.missing.update(missing)
            return totals

        passes.compute(nodes, run_pass)
        options.report_missing(call.missing)
        return values.to_python(result, signature.result)

    def close(self) -> None:
        self._threads.close()
        self._reader.shutdown()

    def _backend(self, options: CallOptions) -> Backend:
        """A store whose clients are at other machines is a back end too, and runs them there."""
        return options.store if isinstance(options.store, Backend) else self._threads

    def _compile(self, computation: tff.Computation) -> interpreter.Expression:
        key = id(computation)  # hashing a computation would serialise it on every call
        if key not in self._compiled:
            self._compiled[key] = interpreter.compile_tree(computation.to_building_block())
            weakref.finalize(computation, self._compiled.pop, key, None)
        return self._compiled[key]


def server_map(computation: Callable[..., Any], arguments: Sequence[tuple]) -> list[Any]:
    """Returns `[computation(*job) for job in arguments]`, computed at the server.

    `computation` has no placements, or is a function that calls such computations. The calls run
    in parallel on this process's threads, never on a cluster. TFF's own runtimes use a plain loop.
    """
    if not isinstance(runtime := current(), LocalRuntime):
        return [computation(*job) for job in arguments]
    results: list[Any] = [None] * len(arguments)

    def run(index: int) -> None:
        with installed(runtime):
            results[index] = computation(*arguments[index])

    runtime._threads.for_each(len(arguments), run)
    return results


@contextlib.contextmanager
def reading_ahead(handles: Sequence[ClientHandle]) -> Iterator[None]:
    """Lets the store cache these clients on another thread during a `with` block.

    It does nothing unless the store has a `read_ahead` and the clients will run in this process.
    An error in reading is raised later, when that client runs.
    """
    runtime, store = current(), current_options().store
    if not (handles and type(runtime) is LocalRuntime and hasattr(store, "read_ahead")):
        yield
        return

    def read() -> None:
        with client_work(store):
            store.read_ahead(handles)  # type: ignore[union-attr]

    reading = runtime._reader.submit(read)
    try:
        yield
    finally:
        futures.wait([reading])


class Background(contextlib.AbstractContextManager["Background"]):
    """Runs one function at a time on another thread, with this thread's runtime and options. On
    any runtime but the local one it runs at once."""

    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="fedweave-background")
        self._running: futures.Future[None] | None = None

    def start(self, function: Callable[..., None], *arguments: object) -> None:
        self.wait()
        if type(runtime := current()) is not LocalRuntime:
            function(*arguments)
            return

        def run() -> None:
            with installed(runtime):
                function(*arguments)

        self._running = self._thread.submit(contextvars.copy_context().run, run)

    def wait(self) -> None:
        """Returns when the function has ended, and raises its error."""
        running, self._running = self._running, None
        if running:
            running.result()

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.wait()


def use_local_runtime(workers: int | None = None) -> None:
    """Runs every later TFF computation in this process. Call it before building a Keras model.

    Args:
        workers: How many clients run at once. By default one on each core, or two on each GPU.
    """
    tff.framework.set_default_context(LocalRuntime(workers))
