import json
import sys

import pytest

import pipelines
from support import on_ray, processes

pytestmark = pytest.mark.skipif(
    not processes.can_isolate(), reason="Ray listens on every interface"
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


def test_a_ray_of_our_own_needs_its_token_and_gives_the_same_bits(clinics, tmp_path):
    found = on_ray_and_here("own", on_ray.ROUTED, clinics, tmp_path)
    assert found["admitted"] == {"ours": True, "another": False}


def test_two_nodes_give_the_same_bits_though_a_worker_dies(clinics, tmp_path):
    found = on_ray_and_here("two", on_ray.PERSONAL, clinics, tmp_path)
    assert (found["nodes"], found["died"]) == (2, True)
    assert found["two_passes"] == [2 * at - 8 for at in range(9)]
