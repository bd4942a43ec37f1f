"""A server in a thread, and clients that know only TF Serving's published API."""

import asyncio
import contextlib
import http.client
import json
import threading
import time

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tfx_artifacts.server.listening import listening
from tfx_artifacts.server.options import ServeOptions
from tfx_artifacts.server.versions import Versions

MODEL = "/v1/models/clinics"
ROWS = {
    "age_years": np.float32([30, 70, np.nan, 66]),
    "dose": np.float32([1.5, np.nan, 3, 2]),
    "ward": np.array(["east", "", "never seen", "west"]),
}
COLUMNS = {name: cells.tolist() for name, cells in ROWS.items()}


class Client:
    def __init__(self, rest, rpc):
        self.rest, self.channel = rest, grpc.insecure_channel(rpc)
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)

    def ask(self, path, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection(self.rest, timeout=60)) as connection:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            is_json = "json" in response.headers["Content-Type"]
            return response.status, json.load(response) if is_json else response.read().decode()

    def predict(self, **body):
        status, answer = self.ask(f"{MODEL}:predict", body)
        assert status == 200, answer
        return answer

    def states(self):
        return {entry["version"]: entry for entry in self.ask(MODEL)[1]["model_version_status"]}

    def metric(self, name):
        lines = self.ask("/monitoring/prometheus/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"fedweave_{name}"))


def request(inputs=ROWS, signature="", **fields):
    return predict_pb2.PredictRequest(
        model_spec={"name": "clinics", "signature_name": signature},
        inputs={name: tf.make_tensor_proto(cells) for name, cells in inputs.items()},
        **fields,
    )


@contextlib.contextmanager
def serving(folder, model_name="clinics", **options):
    options = ServeOptions(
        model_name=model_name,
        rest_api_port=0,
        port=0,
        file_system_poll_wait_seconds=0.05,
        **options,
    )
    loop, server = asyncio.new_event_loop(), listening(Versions(folder), options)
    client = Client(*loop.run_until_complete(server.__aenter__()))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield client
    finally:
        client.channel.close()
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
