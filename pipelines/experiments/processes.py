"""Shares a study's jobs between this process and a few others.

A small model's run is mostly Python, of which a process runs only one thread at a time.
"""

import contextlib
import gc
import logging
import logging.handlers
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from pipelines.clients.store import sharing_rows

# `multiprocessing` would run the user's script again. This starts as the `fedweave` command does.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[2:]
from pipelines.cli.main import prepare_process
prepare_process()
from pipelines.experiments import processes, turn
processes.serve(int(sys.argv[1]))
"""
_SECONDS_TO_STOP = 10
_log = logging.getLogger("fedweave")
_Key = TypeVar("_Key", bound=tuple[Hashable, ...])
Job = Callable[[], Any]  # one that can be pickled


class Jobs(Generic[_Key]):
    """Jobs that wait for a process.

    Args:
        keys: One for each job, in order. Jobs whose keys start alike need the same graphs.
        begin: Returns a key's job when its turn has come, or None to skip it.
        end: Takes a key and its job's result. It and `begin` are never called at the same time.
    """

    def __init__(
        self,
        keys: Sequence[_Key],
        begin: Callable[[_Key], Job | None],
        end: Callable[[_Key, Any], None],
    ) -> None:
        self.waiting, self.begin, self.end = [*keys], begin, end
        self.running = 0


class Processes(contextlib.AbstractContextManager["Processes"]):
    """This process and `count - 1` others, which start at once and end with the `with` block."""

    def __init__(self, count: int) -> None:
        self._changed = threading.Condition()
        self._jobs: Jobs[Any] | None = None
        self._is_open = True
        self._traced = [set[Hashable]() for _ in range(count)]  # kinds of job, by process
        self._others = [_Other() for _ in range(count - 1)]
        self._threads = [
            threading.Thread(target=self._feed, args=pair, daemon=True)
            for pair in enumerate(self._others, 1)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, jobs: Jobs[Any]) -> None:
        """Returns when all the jobs are done."""
        with self._changed:
            self._jobs = jobs
            self._changed.notify_all()
        while taken := self._next(0, until=lambda: not jobs.running):
            key, job = taken
            self._finish(key, job())

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
        for other in self._others:
            other.stop()
        for thread in self._threads:
            thread.join()

    def _feed(self, number: int, other: "_Other") -> None:
        """Passes jobs to another process. If that fails, this one does its job, and so meets and
        reports any error that was the job's own."""
        taken = None
        with other.connection:
            try:
                other.answer()  # it has started
                while taken := self._next(number, until=lambda: False):
                    other.connection.send(taken[1])
                    self._finish(taken[0], other.answer())
            except Exception:
                other.stop()  # so that it has released its run
                with self._changed:
                    if taken and self._jobs and self._is_open:
                        _log.warning("One of the study's processes has ended. The others go on.")
                        self._jobs.waiting.insert(0, taken[0])
                        self._jobs.running -= 1
                        self._changed.notify_all()

    def _next(self, number: int, until: Callable[[], bool]) -> tuple[Any, Job] | None:
        with self._changed:
            while self._is_open:
                if (taken := self._take(number)) or until():
                    return taken
                self._changed.wait()
        return None

    def _take(self, number: int) -> tuple[Any, Job] | None:
        """Prefers a job whose graphs this process has, and then one whose graphs none has."""
        jobs, own = self._jobs, self._traced[number]
        elsewhere = set[Hashable]().union(*self._traced) - own
        while jobs and jobs.waiting:
            key = min(jobs.waiting, key=lambda key: (key[0] not in own, key[0] in elsewhere))
            jobs.waiting.remove(key)
            if job := jobs.begin(key):
                own.add(key[0])
                jobs.running += 1
                return key, job
        return None

    def _finish(self, key: Any, result: Any) -> None:
        with self._changed:
            assert self._jobs
            self._jobs.end(key, result)
            self._jobs.running -= 1
            self._changed.notify_all()


class _Other:
    """Another process. It stops when its standard input closes, even if this one was killed."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only this process, which then stops it
            )

    def answer(self) -> Any:
        """Returns the next result, and logs the messages that come before it."""
        while isinstance(message := self.connection.recv(), logging.LogRecord):
            if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                logger.handle(message)
        return message

    def stop(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_STOP)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()


def serve(descriptor: int) -> None:
    """Does the jobs that come through a connection. It is the whole life of another process."""
    connection = Connection(descriptor)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that drafts are removed
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sending = threading.Lock()  # a run logs from several threads

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    _log.handlers = [logging.handlers.QueueHandler(SimpleNamespace(put_nowait=send))]
    _log.setLevel(logging.INFO)
    gc.freeze()
    try:
        with sharing_rows():
            send(None)
            while True:
                send(connection.recv()())
    finally:
        os._exit(0)  # TensorFlow takes a second to shut down


def _stop_with_parent() -> None:
    sys.stdin.buffer.read()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
