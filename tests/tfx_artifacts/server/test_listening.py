import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tensorflow as tf

from support.serving import COLUMNS, MODEL, Client, request, serving, wait_for
from tfx_artifacts.server import versions


def test_versions_come_and_go_under_load_and_no_request_fails(routed_model, tmp_path):
    for name in ("1", "damaged"):
        shutil.copytree(routed_model / "1", tmp_path / name)
    weights = next((tmp_path / "damaged" / "variables").glob("*.data-*"))
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    stop, seen = threading.Event(), set()

    def keep_asking(client):
        while not stop.wait(0.02):
            assert client.predict(inputs=COLUMNS)["outputs"]["label"][:2] == ["well", "ill"]
            seen.add(client.stub.Predict(request()).model_spec.version.value)

    with serving(tmp_path) as client, ThreadPoolExecutor(4) as pool:
        asking = [pool.submit(keep_asking, client) for _ in range(4)]
        try:
            (tmp_path / "damaged").rename(tmp_path / "2")
            wait_for(lambda: "2" in client.states())
            states = client.states()
            assert [states[name]["state"] for name in "12"] == ["AVAILABLE", "END"]
            assert "damaged" in states["2"]["status"]["error_message"]
            assert client.metric("failed_versions") == 1

            (tmp_path / "2" / "variables" / weights.name).write_bytes(whole)
            wait_for(lambda: 2 in seen)
            assert [client.states()[name]["state"] for name in "12"] == ["END", "AVAILABLE"]
            (tmp_path / "2").rename(tmp_path / "withdrawn")
            wait_for(lambda: client.metric("model_version") == 1)
        finally:
            stop.set()
        for future in asking:
            future.result()


def test_the_command_needs_no_tff_or_beam_and_sigterm_finishes_a_request(routed_model):
    blocked = "sys.modules.update(tensorflow_federated=None, apache_beam=None)"
    program = f"import sys; {blocked}; from pipelines.cli.main import run; run()"
    flags = ["--model_name=clinics", "--rest_api_port=0", "--port=0"]
    command = [sys.executable, "-c", program, "serve", routed_model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(*re.findall(r"127\.0\.0\.1:\d+", process.stderr.readline()))
            body = json.dumps({"inputs": COLUMNS}).encode()
            with contextlib.closing(http.client.HTTPConnection(client.rest)) as slow:
                slow.request("POST", f"{MODEL}:predict", body[:9], {"Content-Length": len(body)})
                wait_for(lambda: client.metric("requests_under_way") == 1)
                process.send_signal(signal.SIGTERM)
                wait_for(lambda: not is_listening(slow.port))
                time.sleep(0.5)  # a server that did not wait would have stopped reading by now
                slow.send(body[9:])
                assert json.load(slow.getresponse())["outputs"]["label"][:2] == ["well", "ill"]
            assert process.wait(30) == 0
            assert process.stderr.read() == "Finishing the requests under way.\n"
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_port_in_use_and_a_folder_without_a_whole_export_are_refused(
    routed_model, tmp_path, refused
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = f"serve {routed_model} --rest_api_port 0 --port {taken.getsockname()[1]}"
        assert "already in use. Choose another --port" in refused(line)
    shutil.copytree(routed_model / "1", tmp_path / "cut" / "1")
    (tmp_path / "cut" / "1" / "saved_model.pb").write_bytes(b"cut")
    assert "missing or damaged" in refused("serve cut")


def test_a_connection_that_stays_idle_is_closed(routed_model):
    with serving(routed_model, idle_timeout_seconds=0.3) as client:
        for sent in (b"", b"GET /heal", b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"):
            host, port = client.rest.split(":")
            with socket.create_connection((host, int(port)), timeout=20) as connection:
                connection.sendall(sent)
                answer = connection.makefile("rb").read()  # which returns once it is closed
            assert (b"200 OK" in answer) == sent.endswith(b"\n")
        states = []
        client.stub.Predict(request())
        client.channel.subscribe(states.append)
        wait_for(lambda: grpc.ChannelConnectivity.IDLE in states)
        client.channel.unsubscribe(states.append)
        assert client.stub.Predict(request()).outputs


@pytest.mark.parametrize("devices", [["CPU"], ["CPU", "GPU"]])
def test_only_a_lone_cpu_gets_the_single_threaded_executor(devices, monkeypatch):
    found = [tf.config.PhysicalDevice(kind, kind) for kind in devices]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda: found)
    config = versions._session_config()
    assert bool(config.experimental.executor_type) == (devices == ["CPU"])
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        with tf.device("/CPU:0"):
            x = tf.compat.v1.placeholder(tf.float32)
            doubled = 2 * x
        with tf.device("/CPU:1"):
            y = doubled + 1
        assert session.run(y, {x: 3}) == 7
