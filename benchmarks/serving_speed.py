"""Latency and throughput of `fedweave serve` beside calling the SavedModel directly, and then
10,000 requests from 32 connections across a version change.

    python benchmarks/serving_speed.py MODEL

The client shares the machine with the server. Rows are random, and the client encodes them once.
"""

import asyncio
import collections
import contextlib
import http.client
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tfx_artifacts.export.saved_model import Export  # isort: skip  (first: it quiets TensorFlow)

import aiohttp
import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

PREDICT = "/v1/models/default:predict"
CONNECTIONS = 32


@contextlib.contextmanager
def server(folder: Path, *flags: str) -> Iterator[tuple[str, str, int]]:
    command = [Path(sys.executable).with_name("fedweave"), "serve", folder, *flags]
    command += ["--rest_api_port=0", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            rest, rpc = re.findall(r"127.0.0.1:\d+", process.stderr.readline())
            yield rest, rpc, process.pid
        finally:
            process.terminate()


def random_rows(export: Export, count: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    makers = {
        "image": lambda shape: random.integers(256, size=[count, *shape], dtype=np.uint8),
        "number": lambda _: random.normal(size=count).astype(np.float32),
    }
    return {
        feature["input"]: makers.get(feature["type"], lambda _: np.full(count, "a"))(
            feature.get("shape")
        )
        for feature in export.manifest["features"]
    }


def as_json(signature: str, rows: dict[str, np.ndarray]) -> bytes:
    inputs = {name: cells.tolist() for name, cells in rows.items()}
    return json.dumps({"signature_name": signature, "inputs": inputs}).encode()


def milliseconds(call: Callable[[], Any], repeats: int) -> str:
    times = []
    for _ in range(repeats + 20):
        started = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - started))
    return f"{statistics.median(times[20:]):.2f} ({np.quantile(times[20:], 0.99):.1f})"


def latency(export: Export, rest: str, rpc: str, signature: str, count: int) -> list[str]:
    rows, loaded = random_rows(export, count), export.load()
    body, connection = as_json(signature, rows), http.client.HTTPConnection(rest)
    request = predict_pb2.PredictRequest(
        model_spec={"name": "default", "signature_name": signature},
        inputs={name: tf.make_tensor_proto(cells) for name, cells in rows.items()},
    )
    stub = prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel(rpc))

    def over_rest() -> Any:
        connection.request("POST", PREDICT, body)
        return json.load(connection.getresponse())["outputs"]

    calls = (lambda: loaded.signatures[signature](**rows), over_rest, lambda: stub.Predict(request))
    return [milliseconds(call, 1000 if count == 1 else 100) for call in calls]


async def load(
    rest: str, body: bytes, requests: int, midway: Callable[[], Any] = lambda: None
) -> tuple[float, collections.Counter[int], float]:
    """Returns the requests a second, how many got each status, and the slowest one's seconds."""
    statuses: collections.Counter[int] = collections.Counter()
    numbers, seconds = iter(range(requests)), []

    async def connection() -> None:
        async with aiohttp.ClientSession(f"http://{rest}") as session:
            for number in numbers:
                if number == requests // 10:
                    midway()
                sent = time.perf_counter()
                async with session.post(PREDICT, data=body) as response:
                    await response.read()
                    statuses[response.status] += 1
                seconds.append(time.perf_counter() - sent)

    started = time.perf_counter()
    await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
    return requests / (time.perf_counter() - started), statuses, max(seconds)


def direct_rate(export: Export) -> float:
    loaded, row = export.load(), random_rows(export, 1)
    loaded.signatures["serving_default"](**row)
    started = time.perf_counter()
    for _ in range(2000):
        loaded.signatures["serving_default"](**row)
    return 2000 / (time.perf_counter() - started)


def ask(rest: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection(rest)) as connection:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        return response.status, response.read()


def megabytes(pid: int) -> str:
    status = Path(f"/proc/{pid}/status").read_text()
    return f"{int(re.search(r'VmRSS:[^0-9]*([0-9]+)', status)[1]) / 1024:.0f}"


def bad_requests(export: Export, rest: str, pid: int) -> None:
    good = as_json("serving_default", random_rows(export, 1))
    wrong = {name: cells[None] for name, cells in random_rows(export, 20).items()}
    bodies = [good[:-5], as_json("zero_shot", wrong), b'{"instances": []}', b'{"inputs": [true]}']
    statuses, memory = collections.Counter(), [megabytes(pid)]
    for _ in range(4):
        statuses.update(
            ask(rest, PREDICT, body)[0] for body in [*bodies * 500, *[b" " * 2**26] * 5]
        )
        memory.append(megabytes(pid))
    print(f"Bad requests by status: {dict(statuses)}. MB before and after each quarter: {memory}")


def main(export: Export, serving: Path) -> None:
    shutil.copytree(export.path, serving / "1")
    shutil.copytree(export.path, serving / "next")
    body = as_json("serving_default", random_rows(export, 1))
    with server(serving, "--max_batch_size=1") as (rest, *_):
        unbatched = asyncio.run(load(rest, body, 3000))[0]
    with server(serving) as (rest, rpc, pid):
        print("| median ms (99th percentile) | direct | REST | gRPC |\n|---|---|---|---|")
        for signature, count in (("serving_default", 1), ("zero_shot", 100)):
            cells = latency(export, rest, rpc, signature, count)
            print(f"| `{signature}` on {count} | {' | '.join(cells)} |")
        batched = asyncio.run(load(rest, body, 5000))[0]
        print(
            f"One-row requests a second: {direct_rate(export):.0f} direct, and over REST from "
            f"{CONNECTIONS} connections {batched:.0f}, or {unbatched:.0f} without batching."
        )
        push = lambda: (serving / "next").rename(serving / "2")  # noqa: E731
        _, statuses, slowest = asyncio.run(load(rest, body, 10_000, push))
        version = json.loads(ask(rest, "/v1/models/default")[1])["model_version_status"][0]
        print(f"Across a change to version {version['version']}, by status: {dict(statuses)}")
        print(f"The slowest of those took {1000 * slowest:.0f} ms.")
        bad_requests(export, rest, pid)


with tempfile.TemporaryDirectory() as scratch:
    main(Export(Path(sys.argv[1])), Path(scratch))
