"""What REST and gRPC share: finding the model, running it, and describing it."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from tfx_artifacts.server import errors
from tfx_artifacts.server.batching import Batcher
from tfx_artifacts.server.loaded import DEFAULT_SIGNATURE, Arrays, LoadedModel, Signature
from tfx_artifacts.server.metrics import Metrics
from tfx_artifacts.server.options import ServeOptions
from tfx_artifacts.server.versions import Versions

_log = logging.getLogger("fedweave")
_Status = get_model_status_pb2.ModelVersionStatus
_LARGEST_AT_ONCE = 8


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
        self._threads = ThreadPoolExecutor(spare_cores + 1)
        self._batcher = Batcher(self._run, options.max_batch_size, spare_cores)

    def model(self, name: str, version: int | None) -> LoadedModel:
        self._require_name(name)
        current = self._versions.current
        if version not in (None, current.version):
            raise errors.NotFound(f"Version {version} is not served. Version {current.version} is.")
        return current

    async def predict(self, signature: Signature, inputs: Arrays) -> Arrays:
        for name in signature.optional - inputs.keys() - self._reported_absent:
            self._reported_absent.add(name)
            _log.warning("A request has no %r, which counts as missing. This is said once.", name)
        inputs = signature.complete(inputs)
        rows = signature.rows(inputs)
        self.check_rows(rows)
        signature.check_finite(inputs)
        if signature.name == DEFAULT_SIGNATURE:
            return await self._batcher.submit(signature, inputs, rows)
        return await self._run(signature, inputs)  # these rows are one client's, and stay apart

    def check_rows(self, rows: int) -> None:
        if rows > self.options.max_request_rows:
            raise errors.TooLarge(
                f"The request has more than {self.options.max_request_rows:,} rows. "
                "Send fewer, or serve with a higher --max_request_rows."
            )

    def check_bytes(self, size: int) -> None:
        if size > self.options.max_request_bytes:
            raise errors.TooLarge(
                f"The request is larger than {self.options.max_request_megabytes} MB. Send fewer "
                "rows, or serve with a higher --max_request_megabytes."
            )

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Bounds the memory of all the requests under way."""
        if self._held_bytes + size > _LARGEST_AT_ONCE * self.options.max_request_bytes:
            raise errors.Unavailable("The server is busy. Try again shortly.")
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
        except errors.RequestError as error:
            status = error.grpc.name
            raise
        except Exception:
            status = errors.Failed.grpc.name
            _log.exception("A request failed.")
            raise errors.Failed("The server failed. Its log says why.") from None
        finally:
            self.under_way -= 1
            self.metrics.requests.labels(api, status).inc()
            self.metrics.seconds.labels(api).observe(time.perf_counter() - started)

    def status(self, name: str, version: int | None) -> get_model_status_pb2.GetModelStatusResponse:
        self._require_name(name)
        known = {number: {"state": _Status.END, "status": {}} for number in self._versions.retired}
        for number, reason in self._versions.failed.items():
            problem = {"error_code": "UNKNOWN", "error_message": reason}
            known[number] = {"state": _Status.END, "status": problem}
        current = self._versions.current.version
        known[current] = {"state": _Status.AVAILABLE, "status": {}}
        if version is not None and version not in known:
            raise errors.NotFound(f"There is no version {version}. Version {current} is served.")
        # The served one first: probes often read only that far.
        order = sorted(known, key=lambda number: (number != current, -number))
        return get_model_status_pb2.GetModelStatusResponse(
            model_version_status=[
                _Status(version=number, **known[number])
                for number in order
                if version in (None, number)
            ]
        )

    def metadata(
        self, name: str, version: int | None
    ) -> get_model_metadata_pb2.GetModelMetadataResponse:
        model = self.model(name, version)
        response = get_model_metadata_pb2.GetModelMetadataResponse(
            model_spec={"name": name, "version": {"value": model.version}}
        )
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=model.definitions)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def _run(self, signature: Signature, inputs: Arrays) -> Arrays:
        self.metrics.batch_rows.labels(signature.name).observe(signature.rows(inputs))
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._run_and_count, signature, inputs
        )

    def _run_and_count(self, signature: Signature, inputs: Arrays) -> Arrays:
        outputs = signature.run(inputs)
        for labels, count in signature.drift.count(inputs).items():
            self.metrics.unusual_cells.labels(*labels).inc(count)
        return outputs

    def _require_name(self, name: str) -> None:
        if name != self.options.model_name:
            raise errors.NotFound(
                f"There is no model {name!r}. This server has {self.options.model_name!r}."
            )
