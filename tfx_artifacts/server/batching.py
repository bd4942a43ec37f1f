"""Runs the requests that are waiting as one batch.

No request waits for others to arrive. A lone one is as quick as without batching, and batches grow
with the load.
"""

import asyncio
import collections
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from tfx_artifacts.server.signature import Arrays, Signature

Run = Callable[[Signature, Arrays], Awaitable[Arrays]]


class _Waiting(NamedTuple):
    signature: Signature
    inputs: Arrays
    rows: int
    answer: asyncio.Future[Arrays]


class Batcher:
    """Batches requests to a signature in which no row affects another."""

    def __init__(self, run: Run, max_rows: int, max_workers: int) -> None:
        self._run, self._max_rows, self._max_workers = run, max_rows, max_workers
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._workers: list[asyncio.Task[None]] = []

    async def submit(self, signature: Signature, inputs: Arrays, rows: int) -> Arrays:
        if rows >= self._max_rows:
            return await self._run(signature, inputs)
        answer: asyncio.Future[Arrays] = asyncio.Future()
        self._queue.append(_Waiting(signature, inputs, rows, answer))
        self._workers = [worker for worker in self._workers if not worker.done()]
        if len(self._workers) < self._max_workers:
            self._workers.append(asyncio.create_task(self._drain()))
        return await answer

    async def _drain(self) -> None:
        while self._queue:
            batch = [self._queue.popleft()]
            room = self._max_rows - batch[0].rows
            # A signature belongs to one version, so versions are never mixed.
            while self._queue and self._queue[0].signature is batch[0].signature:
                if (room := room - self._queue[0].rows) < 0:
                    break
                batch.append(self._queue.popleft())
            await self._answer(batch)

    async def _answer(self, batch: list[_Waiting]) -> None:
        first = batch[0]
        try:
            joined = {
                key: np.concatenate([request.inputs[key] for request in batch])
                for key in first.inputs
            }
            outputs = await self._run(first.signature, joined)
        except Exception as error:
            if len(batch) > 1:  # one request must not fail its neighbours
                for request in batch:
                    await self._answer([request])
            elif not first.answer.cancelled():
                first.answer.set_exception(error)
            return
        end = 0
        for request in batch:
            start, end = end, end + request.rows
            if not request.answer.cancelled():
                request.answer.set_result({key: array[start:end] for key, array in outputs.items()})
