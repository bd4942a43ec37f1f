"""Runs calls of the model in threads, and drops those whose caller has gone."""

import asyncio
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tfx_artifacts.server.signature import RequestError
from tfx_artifacts.server.stopping import run_until

T = TypeVar("T")


class Lane:
    """Runs calls in the order of their arrival, each in one of its threads.

    A call that is cancelled while it waits never runs. One that has begun is stopped only if it is
    a language model's, so long work comes as many calls, each after the last has ended. Long
    requests then also take turns.
    """

    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        # Both are by each call's answer, oldest first, with the time at which it came or began.
        self._waiting: dict[asyncio.Future[Any], tuple[float, Callable[[], Any]]] = {}
        self._running: dict[asyncio.Future[Any], float] = {}
        self._is_closed = False

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._is_closed:
            raise _stopped()
        answer: asyncio.Future[T] = asyncio.Future()
        self._waiting[answer] = time.monotonic(), functools.partial(function, *arguments)
        self._start_calls()
        try:
            return await answer
        finally:
            self._waiting.pop(answer, None)
            del answer  # an error's traceback would hold it, and the request, in a cycle

    @property
    def delay(self) -> float:
        """The seconds for which a call has waited, or for which no thread has come free."""
        if len(self._running) < self._threads:
            return 0.0
        since = [max(self._running.values()), *(came for came, _ in self._waiting.values())]
        return time.monotonic() - min(since)

    def close(self) -> None:
        """Refuses the calls that are not yet answered, and all later ones."""
        self._is_closed = True
        for answer in (*self._waiting, *self._running):
            if not answer.done():
                answer.set_exception(_stopped())

    def join(self) -> None:
        """Waits for the calls that have begun."""
        self._pool.shutdown()

    def _start_calls(self) -> None:
        while self._waiting and len(self._running) < self._threads:
            answer = next(iter(self._waiting))
            _, call = self._waiting.pop(answer)
            if not answer.done():
                self._running[answer] = time.monotonic()
                loop = asyncio.get_running_loop()
                work = loop.run_in_executor(self._pool, run_until, answer.done, call)
                work.add_done_callback(functools.partial(self._finish, answer))

    def _finish(self, answer: asyncio.Future[Any], work: asyncio.Future[Any]) -> None:
        del self._running[answer]
        self._start_calls()
        error = work.exception()
        if answer.done():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(work.result())


def _stopped() -> RequestError:
    return RequestError("The server stopped before it had answered. Send the request again.", 503)
