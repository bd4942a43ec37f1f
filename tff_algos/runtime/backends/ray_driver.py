"""The runtime that hands blocks of the cohort to Ray's workers."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

from tff_algos.runtime.backends import ray_cluster
from tff_algos.runtime.contexts import ClusterError
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Placed, Single
from tff_algos.runtime.local import LocalRuntime

_RETRIES = 3
_BLOCKS_PER_WORKER = 2  # so that one slow block does not hold up a round
_LARGEST_BLOCK = 64


class RayRuntime(LocalRuntime):
    """Gives the local runtime's results, bit for bit, on machines of the same kind.

    Loaders are pickled, and run on the workers. Sinks run here.
    """

    def __init__(self, address: str | None = None, workers: int | None = None) -> None:
        super().__init__(workers)
        self._open = contextlib.ExitStack()
        self._ray = self._open.enter_context(ray_cluster.connected(address, self.threads.count))
        from tff_algos.runtime.backends import (
            ray_worker as block,  # not before: importing Ray reads its settings
        )

        self._block = block
        self._run = self._ray.remote(num_returns=2, max_retries=_RETRIES)(block.run_block)
        self._sent: dict[int, Any] = {}

    def close(self) -> None:
        self._sent.clear()
        self._open.close()
        super().close()

    def _runner(
        self, comp: tff.Computation, arg: Any, nodes: list[Placed], cohort_size: int
    ) -> Callable[[Pass], Totals | None]:
        if not cohort_size:
            return super()._runner(comp, arg, nodes, cohort_size)
        blocks = _blocks(cohort_size, int(self._ray.cluster_resources().get("CPU", 1)))
        numbers = {node: number for number, node in enumerate(nodes)}
        carried: list[Any] = [{}] * len(blocks)

        def run(work: Pass) -> Totals:
            inputs = {source for node in (*work.steps, *work.reductions) for source in node.inputs}
            # One object, which Ray copies once to each node.
            broadcast = self._ray.put(
                {numbers[n]: n.value for n in inputs if isinstance(n, Single)}
            )
            numbered, running = self._block.NumberedPass.of(work, numbers), {}
            for index, positions in enumerate(blocks):
                own = self._block.arguments_for(positions, arg, comp.type_signature.parameter)
                task = self._block.Task(self._reference(comp), own, positions, numbered)
                totals, carried[index] = self._run.remote(task, broadcast, carried[index])
                running[totals] = index
            tree = MergeTree(len(blocks), work.merge)
            while running:
                (finished,), _ = self._ray.wait(list(running))
                index = running.pop(finished)
                tree.add(index, work.delivered(self._result(finished), blocks[index][0]))
            return tree.root

        return run

    def _reference(self, comp: tff.Computation) -> Any:
        if (key := id(comp)) not in self._sent:
            self._sent[key] = self._ray.put(tff.framework.serialize_computation(comp))
            weakref.finalize(comp, self._sent.pop, key, None)
        return self._sent[key]

    def _result(self, reference: Any) -> Totals:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self._ray.exceptions.RayError as error:
            raise ClusterError(
                f"Ray lost some clients {_RETRIES + 1} times ({type(error).__name__}). See whether "
                "its workers run out of memory, and resume."
            ) from error


def _blocks(cohort_size: int, workers: int) -> list[range]:
    """Of a power of two, so that each is a subtree of the cohort's `MergeTree`."""
    even = max(cohort_size // (max(workers, 1) * _BLOCKS_PER_WORKER), 1)
    size = min(1 << (even.bit_length() - 1), _LARGEST_BLOCK)
    return [range(at, min(at + size, cohort_size)) for at in range(0, cohort_size, size)]
