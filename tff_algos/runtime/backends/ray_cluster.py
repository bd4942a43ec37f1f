"""The runtime that sends parts of the cohort to Ray's workers, and the task that they run.

It joins a cluster, or starts one that listens only on loopback, requires a token and makes no
outside request.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import ipaddress
import logging
import os
import pickle
import secrets
import socket
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import tensorflow_federated as tff

from tff_algos.runtime.backend import Backend, Call, Threads, arguments_for, build_graph
from tff_algos.runtime.contexts import CallOptions, ClientStore, ClusterError, client_work
from tff_algos.runtime.devices import WORKERS_PER_GPU, gpus
from tff_algos.runtime.engine import interpreter
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals, split_into_passes
from tff_algos.runtime.local import LocalRuntime

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# The process has one token, since Ray reads it only once.
_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# Despite its name it works on Linux too. It makes loopback the node's address, and Ray's servers
# then bind only that. Ray replaces a loopback address that it is given in any other way.
_ONLY_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SETTINGS = {"log_to_driver": False, "logging_level": logging.ERROR}
_RETRIES = 3
_TASKS_PER_SLOT = 4  # so that one slow task does not hold up a round
_MAX_CLIENTS_PER_CORE = 64
_MAX_CORES = 8  # of a task, whose threads share Python's lock
# A task can't set this itself, because its tensors have already started TensorFlow.
_ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1"}
_threads = functools.cache(Threads)


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[ModuleType]:
    """Yields the module `ray`. Without an address, the cluster ends with the block."""
    if "ray" not in sys.modules and not importlib.util.find_spec("ray"):
        raise ClusterError("Ray is not installed. Install fedweave with its extra [ray].")
    if address:
        _require_listening(address)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(_QUIET if address else _QUIET | _TOKEN))
        # The path must be short, because Ray puts Unix sockets under it.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        import ray

        stack.callback(ray.shutdown)
        if address:
            _join(ray, address)
        else:
            stack.enter_context(_on_loopback(ray))
            _start(ray, home, workers)
        yield ray


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for Ray's processes. Afterwards it also undoes Ray's changes."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _on_loopback(ray: ModuleType) -> Iterator[None]:
    """Ray has already read the setting here. It is put back, so a later run can join a cluster."""
    constants = ray._private.ray_constants
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment(_ONLY_LOOPBACK):
            yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


def _start(ray: ModuleType, home: Path, workers: int) -> None:
    if ray._raylet.get_authentication_mode() != ray._raylet.AuthenticationMode.TOKEN:
        raise ClusterError("Ray was imported without RAY_AUTH_MODE=token. Set that first.")
    # Without this file in its home, Ray asks the metadata servers of three clouds where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    resources = {"num_cpus": workers, "num_gpus": len(gpus()), "include_dashboard": False}
    before = _open_to_the_network()
    with _environment({"HOME": str(home)}):
        ray.init("local", _temp_dir=str(home), **resources, **_SETTINGS)
    if opened := _open_to_the_network() - before:  # another version of Ray may bind otherwise
        raise ClusterError(
            f"Ray {ray.__version__} listened on {min(opened)}, which other machines can reach, so "
            "it was stopped. Use --runtime local, or name a cluster of your own with --ray_address."
        )


def _open_to_the_network() -> set[str]:
    """Returns where this process and its descendants listen, other than on loopback."""
    import psutil  # Ray brings it

    found = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # it has ended
            for link in process.net_connections("tcp"):
                host = ipaddress.ip_address(link.laddr.ip.removeprefix("::ffff:"))
                if link.status == psutil.CONN_LISTEN and not host.is_loopback:
                    found.add(f"{host} port {link.laddr.port}")
    return found


def _join(ray: ModuleType, address: str) -> None:
    try:
        ray.init(address, **_SETTINGS)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ClusterError(
            f"Can't join the Ray cluster at {address}: {reason}. This machine must be one of "
            "its nodes, with its RAY_AUTH_MODE and RAY_AUTH_TOKEN."
        ) from None


def _require_listening(address: str) -> None:
    """Fails fast if nothing listens at `address`. Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        raise ClusterError(f"No Ray answers at {address}. Give its head's HOST:PORT.") from None


class RayRuntime(LocalRuntime):
    """Gives the local runtime's results, bit for bit, on machines of the same kind.

    Handles and loaders are pickled, and loaded on the workers. Sinks run in this process.
    """

    def __init__(self, address: str | None = None, workers: int | None = None) -> None:
        super().__init__(workers)
        self._open = contextlib.ExitStack()
        ray = self._open.enter_context(connected(address, self._threads.count))
        self._cluster = RayBackend(ray)
        self._open.callback(self._cluster.sent.clear)

    def close(self) -> None:
        self._open.close()
        super().close()

    def _backend(self, options: CallOptions) -> Backend:
        only_here = options.store is not None and options.reopen is None
        return super()._backend(options) if only_here else self._cluster


@dataclasses.dataclass(frozen=True)
class _Stored:
    """Fetches an object from Ray's object store. Copies are equal, so workers can cache by it."""

    reference: Any  # a `ray.ObjectRef`

    def __call__(self) -> bytes:
        import ray  # not at the top: importing Ray reads its settings

        return ray.get(self.reference)


class Slots(NamedTuple):
    """How a cluster is divided among tasks. A task runs its clients on several cores of a node and
    merges their sums there, so the driver gets one result for all of them."""

    tasks: int  # that run at once
    cores: int
    gpus: int

    @classmethod
    def of(cls, nodes: list[dict[str, float]]) -> "Slots":
        """Takes each node's resources. If every node with cores has a GPU, each task takes one."""
        nodes = [node for node in nodes if node.get("CPU", 0) >= 1] or [{"CPU": 1}]
        sizes = [(int(node["CPU"]), int(node.get("GPU", 0))) for node in nodes]
        if all(gpus for _, gpus in sizes):
            cores = min(WORKERS_PER_GPU, *(max(cpus // gpus, 1) for cpus, gpus in sizes))
            return cls(sum(map(min, sizes)), cores, 1)
        cores = min(_MAX_CORES, *(max(cpus // 2, 1) for cpus, _ in sizes))
        return cls(sum(cpus // cores for cpus, _ in sizes), cores, 0)

    def split(self, cohort_size: int) -> list[range]:
        """Gives each task 2^k clients, so that its sum is a subtree of a `MergeTree`."""
        even = max(cohort_size // (self.tasks * _TASKS_PER_SLOT), self.cores)
        size = 1 << (min(even, _MAX_CLIENTS_PER_CORE * self.cores).bit_length() - 1)
        return [
            range(first, min(first + size, cohort_size)) for first in range(0, cohort_size, size)
        ]


class RayBackend(Backend):
    def __init__(self, ray: ModuleType) -> None:
        self._ray = ray
        # By default Ray would end a worker after each task that has a GPU.
        options = {"num_returns": 2, "max_retries": _RETRIES, "max_calls": 0}
        self._run = ray.remote(**options, runtime_env={"env_vars": _ONE_THREAD})(run_task)
        self.sent: dict[int, _Stored] = {}  # computations, by id

    def run_pass(self, call: Call, work: Pass) -> tuple[Totals, set[int]]:
        slots = Slots.of([node["Resources"] for node in self._ray.nodes() if node["Alive"]])
        run = self._run.options(num_cpus=slots.cores, num_gpus=slots.gpus)
        if not call.carried:  # by task, fixed in the first pass: the cluster may grow or shrink
            call.carried.update({positions: {} for positions in slots.split(call.cohort_size)})
        inputs = {source for node in (*work.steps, *work.reductions) for source in node.inputs}
        broadcast = self._ray.put(call.values_of(inputs))  # Ray copies it once to each node
        depth, running = work.reductions[0].depth, {}
        shared = self._send(call.computation), self._ray.cloudpickle.dumps(call.options.reopen)
        parameter = call.computation.type_signature.parameter
        for index, (positions, carried) in enumerate(call.carried.items()):
            arguments = arguments_for(positions, call.argument, parameter)
            task = Task(*shared, arguments, positions, call.missing, depth, slots.cores)
            result, call.carried[positions] = run.remote(task, broadcast, carried)
            running[result] = index, positions[0]
        tree, missing = MergeTree(len(running), work.merge), set()
        while running:
            (finished,), _ = self._ray.wait(list(running))
            (index, first), (totals, lost) = running.pop(finished), self._result(finished)
            with client_work(call.options.store):
                totals = work.deliver(totals, first)
            tree.add(index, totals)
            missing |= lost
        return tree.root, missing

    def _send(self, computation: tff.Computation) -> _Stored:
        if (key := id(computation)) not in self.sent:
            serialised = tff.framework.serialize_computation(computation)
            self.sent[key] = _Stored(self._ray.put(serialised))
            weakref.finalize(computation, self.sent.pop, key, None)
        return self.sent[key]

    def _result(self, reference: object) -> tuple[Totals, set[int]]:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self._ray.exceptions.RayError as error:
            raise ClusterError(
                f"Ray lost some clients {_RETRIES + 1} times ({type(error).__name__}). See whether "
                "its workers run out of memory, and resume."
            ) from error


class Task(NamedTuple):
    """One pass over a part of the cohort."""

    computation: Callable[[], bytes]  # fetches the serialised computation, once for each worker
    reopen: bytes  # the pickled function that opens the store, or a pickled None
    arguments: list[object]  # from `arguments_for`
    positions: range
    missing: set[int]
    depth: int  # which pass
    cores: int


def run_task(task: Task, broadcast: dict[int, Any], carried: dict[int, Any]) -> tuple[Any, Any]:
    """Runs on a worker. Returns `(totals, missing clients)`, and what a later pass needs."""
    nodes: list[Any] = build_graph(*_compiled(task.computation), task.arguments)
    for index, value in broadcast.items():
        nodes[index].value = value
    work = split_into_passes(nodes)[task.depth]
    tree, store = MergeTree(len(task.positions), work.merge), _store(task.reopen)

    def run_client(index: int) -> None:
        with client_work(store):
            totals = work.run_client(task.positions[index], carried, task.missing)
        tree.add(index, totals)

    _threads(task.cores).for_each(len(task.positions), run_client)
    return (tree.root, task.missing), carried


@functools.lru_cache(maxsize=32)
def _compiled(fetch: Callable[[], bytes]) -> tuple[interpreter.Expression, tff.FunctionType]:
    computation = tff.framework.deserialize_computation(fetch())
    return interpreter.compile_tree(computation.to_building_block()), computation.type_signature


@functools.lru_cache(maxsize=2)
def _store(pickled: bytes) -> ClientStore | None:
    reopen = pickle.loads(pickled)
    return reopen and reopen()
