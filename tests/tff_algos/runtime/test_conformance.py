import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tree

from keras_models.base.errors import InputError
from pipelines.options.training import RuntimeOptions
from pipelines.training.devices import open_runtime
from support import conformance, processes
from tff_algos.runtime import reference_worker

pytestmark = pytest.mark.skipif(not processes.can_isolate(), reason="TFF's worker would be refused")
WITHOUT_NAMESPACES = """
import ctypes, errno, socket, sys
sys.path.append("{}")
import reference_worker
ctypes.set_errno(errno.EPERM)
reference_worker._libc.unshare = lambda flags: -1
socket.if_nameindex = lambda: [(1, "lo"), (2, "eth0")]
sys.exit(reference_worker.main("/bin/false", *sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def on_tffs_runtime(tmp_path_factory):
    results = tmp_path_factory.mktemp("conformance") / "results.pickle"
    done = processes.run(sys.executable, "-m", "support.conformance", results, isolated=True)
    assert done.returncode == -signal.SIGKILL, done.stderr[-3000:]
    return pickle.loads(results.read_bytes())


@pytest.mark.parametrize("name", conformance.CASES)
def test_both_runtimes_give_the_same_result(name, on_tffs_runtime):
    ours, theirs = conformance.CASES[name](), on_tffs_runtime[name]
    tree.assert_same_structure(ours, theirs)
    for a, b in zip(tree.flatten(ours), tree.flatten(theirs), strict=True):
        if isinstance(a, bytes):
            assert a == (b if isinstance(b, bytes) else b.encode())
        else:
            assert np.asarray(a).dtype == np.asarray(b).dtype
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_a_dead_worker_is_an_error_and_not_a_wait(on_tffs_runtime):
    assert "worker process ended" in on_tffs_runtime["dead worker"]


def test_a_worker_does_not_outlive_a_driver_that_is_killed(on_tffs_runtime):
    assert len(on_tffs_runtime["orphans"]) == 2
    for status in (Path(f"/proc/{pid}/status") for pid in on_tffs_runtime["orphans"]):
        assert not status.exists() or "zombie" in status.read_text()


def test_only_the_worker_listens_and_it_has_a_network_of_its_own(on_tffs_runtime):
    listeners = [(found["name"], found["is_apart"]) for found in on_tffs_runtime["listeners"]]
    assert listeners == [("worker_binary", True)]


def test_without_a_namespace_the_worker_is_not_started(tmp_path, monkeypatch):
    launcher = tmp_path / "launcher.py"
    launcher.write_text(WITHOUT_NAMESPACES.format(Path(reference_worker.__file__).parent))
    monkeypatch.setattr(reference_worker, "__file__", str(launcher))
    with (
        pytest.raises(InputError, match=r"no network namespace \(Operation not permitted\)"),
        open_runtime(RuntimeOptions(runtime="tff")),
    ):
        pass
