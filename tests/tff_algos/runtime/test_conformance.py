import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tree

from support import conformance, processes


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
    status = Path(f"/proc/{on_tffs_runtime['orphan']}/status")
    assert not status.exists() or "zombie" in status.read_text()
