import json
import sys
from unittest import mock

import pytest

import pipelines
from support import on_ray, processes
from tff_algos.runtime import ClusterError
from tff_algos.runtime.backends import ray_cluster

pytestmark = pytest.mark.skipif(
    not processes.can_isolate(), reason="`ray start` listens on every interface"
)


def on_ray_and_here(how, options, data, folder):
    done = processes.run(sys.executable, on_ray.__file__, how, data, folder / "ray", isolated=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found, local = (
        json.loads(done.stdout.splitlines()[-1]),
        pipelines.train(data, folder / "local", **options),
    )
    for key in ("weights_sha256", "protocols", "bytes_up"):
        assert found["summary"][key] == local[key]
    assert found["left"] == []
    return found


def test_a_ray_of_our_own_is_off_the_network_and_gives_the_same_bits(clinics, tmp_path):
    found = on_ray_and_here("own", on_ray.ROUTED, clinics, tmp_path)
    assert found["admitted"] == {"ours": True, "another": False}
    assert {"gcs_server", "raylet"} <= {process["name"] for process in found["listeners"]}
    assert {host for process in found["listeners"] for host in process["hosts"]} == {"127.0.0.1"}
    assert found["reports"] == ["0"]


def test_a_ray_that_binds_other_addresses_is_stopped(monkeypatch):
    sockets = iter([set(), {"0.0.0.0 port 6379"}])
    monkeypatch.setattr(ray_cluster, "_open_to_the_network", lambda: next(sockets))
    monkeypatch.setitem(sys.modules, "ray", ray := mock.Mock(__version__="9"))
    ray._raylet.get_authentication_mode.return_value = ray._raylet.AuthenticationMode.TOKEN
    with pytest.raises(ClusterError, match=r"listened on 0\.0\.0\.0 port 6379"):
        ray_cluster.RayRuntime()
    ray.shutdown.assert_called_once()


def test_two_nodes_give_the_same_bits_though_a_worker_dies(clinics, tmp_path):
    found = on_ray_and_here("two", on_ray.PERSONAL, clinics, tmp_path)
    assert (found["nodes"], found["died"]) == (2, True)
    assert found["two_passes"] == [2 * at - 8 for at in range(9)]
