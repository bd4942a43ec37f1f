"""Long, abandoned and stuck requests. A call of the model is held for as long as a test needs."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

from support import processes
from support.serving import COLUMNS, MODEL, ROWS, Client, request, serving, wait_for
from tfx_artifacts.server import service
from tfx_artifacts.server.signature import Signature

STORED = processes.ROOT / "tests" / "stored" / "4" / "model"
THREADS = 2  # of each lane


@pytest.fixture(scope="module")
def client():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(service.os, "sched_getaffinity", lambda _: range(THREADS))
        with serving(STORED, max_explain_rows=3000) as client:
            yield client


@contextlib.contextmanager
def holding(client, monkeypatch, least_rows):
    """Holds each call of that many rows until the block ends, and yields the list of them."""
    run, calls, release = Signature.run, [], threading.Event()

    def held(signature, inputs):
        if len(inputs["dose"]) >= least_rows and signature.name == "serving_default":
            calls.append(len(inputs["dose"]))
            release.wait()
        return run(signature, inputs)

    monkeypatch.setattr(Signature, "run", held)
    try:
        yield calls
    finally:
        release.set()
    # The answer to a long request shows that the calls before it have had their turn.
    client.stub.Predict(request(repeated(4000), "zero_shot"))


def repeated(rows):
    return {name: np.resize(cells, rows) for name, cells in ROWS.items()}


def send(client, api, rows):
    """Sends a request, and returns a function that abandons it."""
    if api == "grpc":
        return client.stub.Predict.future(request(repeated(rows))).cancel
    connection = http.client.HTTPConnection(client.rest)
    body = {"inputs": {name: cells.tolist() for name, cells in repeated(rows).items()}}
    connection.request("POST", f"{MODEL}:{api}", json.dumps(body))
    return connection.close


@pytest.mark.parametrize("api, least_rows", [("predict", 900), ("grpc", 900), ("explain", 2000)])
def test_short_requests_pass_long_ones_and_abandoned_work_is_dropped(
    client, monkeypatch, api, least_rows
):
    with holding(client, monkeypatch, least_rows) as calls:
        abandons = [send(client, api, 3000) for _ in range(THREADS + 2)]
        wait_for(
            lambda: (len(calls), client.metric("requests_under_way")) == (THREADS, THREADS + 2)
        )
        assert len(client.predict(inputs=COLUMNS)["outputs"]["label"]) == 4
        assert client.ask("/healthz")[0] == 200
        for abandon in abandons:
            abandon()
        wait_for(lambda: client.metric("requests_under_way") == 0)
    assert len(calls) == THREADS


def test_the_slices_of_a_long_request_come_back_in_order(client):
    calls, inputs = client.metric("batch_rows_count"), repeated(2500)
    inputs["age_years"] = np.linspace(20, 80, 2500, dtype=np.float32)
    sliced, whole = (
        client.stub.Predict(request(inputs, name)).outputs["probabilities"].float_val
        for name in ("serving_default", "zero_shot")
    )
    np.testing.assert_allclose(sliced, whole, atol=1e-6)
    assert client.metric("batch_rows_count") == calls + 3 + 1


@pytest.mark.parametrize("rows", [4, 300], ids=["batched", "alone"])
def test_a_server_whose_short_requests_are_stuck_is_not_healthy(client, monkeypatch, rows):
    monkeypatch.setattr(service, "_MAX_DELAY_SECONDS", 0.05)
    with holding(client, monkeypatch, rows) as calls:
        abandons = [send(client, "predict", rows)]
        wait_for(lambda: calls)
        abandons.append(send(client, "predict", rows))
        wait_for(lambda: client.ask("/healthz")[0] == 503)
        assert "overloaded" in client.ask("/healthz")[1]["error"]
        for abandon in abandons:
            abandon()
    wait_for(lambda: client.ask("/healthz")[0] == 200)


NEVER_ANSWERS = """
import threading
from pipelines.cli.main import run
from tfx_artifacts.server import listening, signature
listening._GRACE_SECONDS, listening._EXIT_SECONDS = 0.2, 1.5
signature.DriftCounter.count = lambda *_: threading.Event().wait()
run()
"""


def test_sigterm_ends_a_server_whose_model_never_answers():
    flags = ["--model_name=clinics", "--rest_api_port=0", "--port=0"]
    command = [sys.executable, "-c", NEVER_ANSWERS, "serve", STORED, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            addresses = (re.findall(r"127\.0\.0\.1:\d+", line) for line in process.stderr)
            client = Client(*next(filter(None, addresses)))
            with contextlib.closing(http.client.HTTPConnection(client.rest, timeout=60)) as stuck:
                stuck.request("POST", f"{MODEL}:predict", json.dumps({"inputs": COLUMNS}))
                wait_for(lambda: client.metric("batch_rows_count") == 1)
                process.terminate()
                assert stuck.getresponse().status == 503
            assert process.wait(60) == 0
            assert "exits without waiting" in process.stderr.read()
        finally:
            process.kill()
