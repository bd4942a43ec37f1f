"""Does what REST and gRPC share: finds the model, runs it in batches, and counts requests."""

import asyncio
import collections
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import prometheus_client as prometheus
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus

from tfx_artifacts.server.lanes import Lane
from tfx_artifacts.server.options import ServeOptions
from tfx_artifacts.server.signature import (
    DEFAULT_SIGNATURE,
    GENERATE,
    Arrays,
    RequestError,
    Signature,
)
from tfx_artifacts.server.versions import LoadedModel, Versions

Run = Callable[[Signature, Arrays], Awaitable[Arrays]]
_log = logging.getLogger("fedweave")
_LARGEST_AT_ONCE = 8  # all requests under way may hold as many bytes as this many of the largest
_MAX_DELAY_SECONDS = 5  # of short requests, in a healthy server
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
GRPC_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
}


class _Waiting(NamedTuple):
    signature: Signature
    inputs: Arrays
    rows: int
    answer: asyncio.Future[Arrays]
    came: float


class Batcher:
    """Runs waiting requests as one batch, for a signature in which no row affects another.

    No request waits for others to arrive, so a lone one is as quick as without batching.
    """

    def __init__(self, run: Run, max_rows: int, max_workers: int) -> None:
        self._run, self._max_rows, self._max_workers = run, max_rows, max_workers
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._workers: list[asyncio.Task[None]] = []

    async def submit(self, signature: Signature, inputs: Arrays, rows: int) -> Arrays:
        if rows >= self._max_rows:
            return await self._run(signature, inputs)
        answer: asyncio.Future[Arrays] = asyncio.Future()
        self._queue.append(_Waiting(signature, inputs, rows, answer, time.monotonic()))
        self._workers = [worker for worker in self._workers if not worker.done()]
        if len(self._workers) < self._max_workers:
            self._workers.append(asyncio.create_task(self._drain()))
        return await answer

    @property
    def delay(self) -> float:
        """The seconds for which the oldest request has waited for a batch."""
        return time.monotonic() - self._queue[0].came if self._queue else 0.0

    async def _drain(self) -> None:
        while self._drop_abandoned():
            batch = [self._queue.popleft()]
            room = self._max_rows - batch[0].rows
            # A signature belongs to one version, so versions are never mixed.
            while self._drop_abandoned() and self._queue[0].signature is batch[0].signature:
                if (room := room - self._queue[0].rows) < 0:
                    break
                batch.append(self._queue.popleft())
            await self._answer(batch)

    def _drop_abandoned(self) -> bool:
        """Drops the first requests if their callers have gone, and says whether any is left."""
        while self._queue and self._queue[0].answer.cancelled():
            self._queue.popleft()
        return bool(self._queue)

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


class Metrics:
    """Holds what Prometheus scrapes. No label comes from a request, so no client adds series."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "fedweave", "registry": self.registry}
        self.requests = prometheus.Counter(
            "requests", "Prediction requests answered.", ["api", "status"], **ours
        )
        self.under_way = prometheus.Gauge("requests_under_way", "Unanswered requests.", **ours)
        self.seconds = prometheus.Histogram(
            "request_seconds", "Latency of predictions.", ["api"], buckets=_SECONDS, **ours
        )
        self.batch_rows = prometheus.Histogram(
            "batch_rows",
            "Rows in each call of the model.",
            ["signature"],
            buckets=[4**power for power in range(8)],
            **ours,
        )
        self.unusual_cells = prometheus.Counter(
            "unusual_cells",
            "Cells that were missing, an unknown category or outside their usual range.",
            ["input", "kind"],
            **ours,
        )
        self.version = prometheus.Gauge("model_version", "The version being served.", **ours)
        self.failed = prometheus.Gauge("failed_versions", "Versions that failed to load.", **ours)


class Service:
    def __init__(self, versions: Versions, options: ServeOptions) -> None:
        self.options = options
        self.under_way = 0
        self.stopping = False
        self.metrics = Metrics()
        self.metrics.under_way.set_function(lambda: self.under_way)
        self.metrics.version.set_function(lambda: versions.current.version)
        self.metrics.failed.set_function(lambda: len(versions.failed))
        self._versions = versions
        self._held_bytes = 0
        self._reported_absent: set[str] = set()
        spare_cores = max(len(os.sched_getaffinity(0)) - 1, 1)  # one reads and writes the requests
        # Long requests have threads of their own, so that short ones never wait for them.
        self._short_lane, self.long_lane = Lane(spare_cores + 1), Lane(spare_cores + 1)
        self._batcher = Batcher(self._run, options.max_batch_size, spare_cores)

    def model(self, name: str, version: int | None) -> LoadedModel:
        self._require_name(name)
        current = self._versions.current
        if version not in (None, current.version):
            raise RequestError(
                f"Version {version} is not served. Version {current.version} is.", 404
            )
        return current

    async def predict(self, signature: Signature, inputs: Arrays) -> Arrays:
        for name in signature.optional - inputs.keys() - self._reported_absent:
            self._reported_absent.add(name)
            _log.warning("A request has no %r, which counts as missing. This is said once.", name)
        inputs = signature.complete(inputs)
        rows = signature.rows(inputs)
        self.check_rows(rows)
        signature.check_finite(inputs)
        if signature.name == GENERATE:
            self._check_tokens(int(signature.tokens(inputs).sum()))
        if signature.work(inputs).sum() > 1:
            return await self._run_in_slices(signature, inputs)
        if signature.name == DEFAULT_SIGNATURE:
            return await self._batcher.submit(signature, inputs, rows)
        return await self._run(signature, inputs)  # these rows are one client's, and stay apart

    def check_health(self) -> None:
        """Raises unless a short request would be taken up soon."""
        if self.stopping:
            raise RequestError("The server is stopping.", 503)
        if (delay := max(self._short_lane.delay, self._batcher.delay)) > _MAX_DELAY_SECONDS:
            raise RequestError(f"The server is overloaded. Requests wait over {int(delay)} s.", 503)

    def check_rows(self, rows: int) -> None:
        if rows > self.options.max_request_rows:
            raise RequestError(
                f"The request has more than {self.options.max_request_rows:,} rows. "
                "Send fewer, or serve with a higher --max_request_rows.",
                413,
            )

    def check_bytes(self, size: int) -> None:
        if size > self.options.max_request_bytes:
            raise RequestError(
                f"The request is larger than {self.options.max_request_megabytes} MB. Send fewer "
                "rows, or serve with a higher --max_request_megabytes.",
                413,
            )

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts `size` bytes as in use during the block, and refuses them if memory is short."""
        if self._held_bytes + size > _LARGEST_AT_ONCE * self.options.max_request_bytes:
            raise RequestError("The server is busy. Try again shortly.", 503)
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size

    @contextlib.contextmanager
    def answering(self, api: str) -> Iterator[None]:
        """Counts and times a prediction. Whatever goes wrong leaves as a `RequestError`."""
        started, status = time.perf_counter(), "CANCELLED"
        self.under_way += 1
        try:
            yield
            status = "OK"
        except RequestError as error:
            status = GRPC_CODES[error.status].name
            raise
        except Exception:
            status = "INTERNAL"
            _log.exception("A request failed.")
            raise RequestError("The server failed. Its log says why.", 500) from None
        finally:
            self.under_way -= 1
            self.metrics.requests.labels(api, status).inc()
            self.metrics.seconds.labels(api).observe(time.perf_counter() - started)

    def status(self, name: str, version: int | None) -> GetModelStatusResponse:
        """Lists the served version first, since probes often read no further, then the others."""
        self._require_name(name)
        current = self._versions.current.version
        known = {number: {"state": "END", "status": {}} for number in self._versions.retired}
        for number, reason in self._versions.failed.items():
            problem = {"error_code": "UNKNOWN", "error_message": reason}
            known[number] = {"state": "END", "status": problem}
        known[current] = {"state": "AVAILABLE", "status": {}}
        if version is not None and version not in known:
            raise RequestError(f"There is no version {version}. Version {current} is served.", 404)
        order = sorted(known, key=lambda number: (number != current, -number))
        asked = [number for number in order if version in (None, number)]
        statuses = [ModelVersionStatus(version=number, **known[number]) for number in asked]
        return GetModelStatusResponse(model_version_status=statuses)

    def metadata(self, name: str, version: int | None) -> GetModelMetadataResponse:
        model = self.model(name, version)
        response = GetModelMetadataResponse(
            model_spec={"name": name, "version": {"value": model.version}}
        )
        signatures = SignatureDefMap(signature_def=model.definitions)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def close(self) -> None:
        """Refuses the requests that still need the model."""
        self._short_lane.close()
        self.long_lane.close()

    def join(self) -> None:
        """Waits for the calls of the model that have begun."""
        self._short_lane.join()
        self.long_lane.join()

    async def _run_in_slices(self, signature: Signature, inputs: Arrays) -> Arrays:
        parts = [await self._run(signature, x, self.long_lane) for x in signature.slices(inputs)]
        return {name: np.concatenate([part[name] for part in parts]) for name in signature.outputs}

    async def _run(self, signature: Signature, inputs: Arrays, lane: Lane | None = None) -> Arrays:
        self.metrics.batch_rows.labels(signature.name).observe(signature.rows(inputs))

        def run_and_count() -> Arrays:
            outputs = signature.run(inputs)
            for labels, count in signature.drift.count(inputs).items():
                self.metrics.unusual_cells.labels(*labels).inc(count)
            return outputs

        return await (lane or self._short_lane).run(run_and_count)

    def _check_tokens(self, tokens: int) -> None:
        if tokens > self.options.max_request_tokens:
            raise RequestError(
                f"The request's rows ask for {tokens:,} tokens in all, and the limit is "
                f"{self.options.max_request_tokens:,}. Send fewer rows, ask for fewer tokens, or "
                "serve with a higher --max_request_tokens."
            )

    def _require_name(self, name: str) -> None:
        if name != self.options.model_name:
            raise RequestError(
                f"There is no model {name!r}. This server has {self.options.model_name!r}.", 404
            )
