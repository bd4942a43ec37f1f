"""As a script, in a network namespace: trains on Ray, and prints what it saw as JSON.

`own DATA OUT` lets fedweave start its Ray. `two DATA OUT` starts a head and a second node.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from support import processes

OPTIONS = {"model": "mlp-4", "rounds": 3, "pretrain_steps": 5, "clients_per_round": 7}
PERSONAL = {"method": "pfedmoe", "architectures": "mlp-4,mlp-6", **OPTIONS}
ROUTED = {"method": "ddome", "anchors": "dataset", "anchor_rounds": 1, **OPTIONS}
ASK = "import ray, sys; ray._raylet.GcsClient(sys.argv[1]).internal_kv_keys(b'', None, 5)"


def own(data, out):
    import pipelines
    from pipelines.training.driver import Driver

    if shutil.which("ip"):  # an address that Ray would prefer. Its packets stay in this namespace
        for words in ("address add 192.0.2.1 dev lo", "route add default dev lo src 192.0.2.1"):
            subprocess.run(["ip", *words.split()], check=True)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "1"
    run_round, seen, listeners, reports = Driver._round, {}, [], set()

    def watched(*arguments):
        listeners.extend(processes.listeners())
        for child in psutil.Process().children():
            if child.name() in ("gcs_server", "raylet"):
                reports.add(child.environ()["RAY_USAGE_STATS_ENABLED"])
        if not seen:
            address = sys.modules["ray"].get_runtime_context().gcs_address
            for name, token in (("ours", os.environ["RAY_AUTH_TOKEN"]), ("another", "0" * 64)):
                environment = {**os.environ, "RAY_AUTH_TOKEN": token}
                done = subprocess.run(
                    [sys.executable, "-c", ASK, address], env=environment, capture_output=True
                )
                seen[name] = done.returncode == 0
        return run_round(*arguments)

    Driver._round = watched
    summary = pipelines.train(data, out, runtime="ray", workers=1, **ROUTED)
    time.sleep(1)
    return {"summary": summary, "admitted": seen, "listeners": listeners, "reports": [*reports]}


def two(data, out):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"HOME": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "1" * 64}
        start = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
        start += ["--disable-usage-stats", "--object-store-memory=100000000"]
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={home}"]
        nodes = []
        try:
            for words in (head, ["--address=127.0.0.1:6379"]):
                nodes.append(
                    subprocess.Popen(
                        [*start, *words],
                        stdout=subprocess.PIPE,
                        text=True,
                        env={**os.environ, "PYTHONUNBUFFERED": "1"},
                    )
                )
                assert any("runtime started" in line for line in nodes[-1].stdout)
            return on_two_nodes(data, out, Path(home))
        finally:
            for node in reversed(nodes):
                node.terminate()
                node.wait()


def centred():
    """Needs two passes, and a client's value from the first in the second."""
    import numpy as np
    import tensorflow_federated as tff

    double = tff.tensorflow.computation(lambda value: 2 * value)
    minus = tff.tensorflow.computation(lambda value, mean: value - mean)

    @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
    def centre(values):
        doubled = tff.federated_map(double, values)
        return tff.federated_map(
            minus, (doubled, tff.federated_broadcast(tff.federated_mean(doubled)))
        )

    return centre


def on_two_nodes(data, out, folder):
    import pipelines
    from pipelines.training.driver import Driver

    run_round, seen = Driver._round, {}

    def context(at):
        """Notes the node. The first time, the worker dies."""
        import ray

        (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        if at == 3 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        time.sleep(0.2)
        return float(at)

    def watched(*arguments):
        if not seen:
            seen["two_passes"] = centred()([lambda at=at: context(at) for at in range(9)])
        return run_round(*arguments)

    Driver._round = watched
    summary = pipelines.train(data, out, runtime="ray", ray_address="127.0.0.1:6379", **PERSONAL)
    nodes = len([*folder.glob("node-*")])
    return {"summary": summary, "nodes": nodes, "died": (folder / "died").exists(), **seen}


if __name__ == "__main__":
    assert [*psutil.net_if_addrs()] == ["lo"], "`ray start` listens on every interface"
    found = globals()[sys.argv[1]](*sys.argv[2:])
    left = [one for one in psutil.Process().children(recursive=True) if one.status() != "zombie"]
    print(json.dumps({**found, "left": [one.name() for one in left]}, default=float))
