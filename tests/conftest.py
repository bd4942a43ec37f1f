import gc

import cachetools
import hypothesis
import numpy as np
import pytest

import pipelines
import tff_algos
from pipelines.cli.main import main
from support import files
from tfx_artifacts.release import lineage

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tff_algos.use_local_runtime()


def pytest_collection_finish():
    """Most of the tests' time is tracing, so spare that the collector's passes, and repeats."""
    from tff_algos.core import tracing

    gc.freeze()
    gc.set_threshold(200_000, 10, 10)
    tracing._traced = cachetools.LRUCache(512)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def digits_file(tmp_path_factory):
    return files.write_digits(tmp_path_factory.mktemp("digits") / "digits.npz")


@pytest.fixture(scope="session")
def digits(digits_file):
    out = digits_file.parent / "data"
    return pipelines.partition(digits_file, out, scheme="labels:4", domains=5, clients=15)


@pytest.fixture(scope="session")
def clinics_file(tmp_path_factory):
    return files.write_csv(tmp_path_factory.mktemp("clinics") / "clinics.csv", files.clinic_rows())


@pytest.fixture(scope="session")
def clinics(clinics_file):
    out = clinics_file.parent / "data"
    return pipelines.partition(
        clinics_file, out, label="outcome", client_column="clinic", anchors=3
    )


@pytest.fixture(scope="session")
def routed_run(clinics):
    out = clinics.parent / "routed"
    pipelines.train(clinics, out, method="ddome", top_k=2, adapt=True, rounds=12, pretrain_steps=50)
    return out


@pytest.fixture(scope="session")
def routed_model(routed_run):
    return pipelines.export(routed_run, routed_run.parent / "routed-model").parent


@pytest.fixture(scope="session")
def personal_run(clinics, tmp_path_factory):
    out = tmp_path_factory.mktemp("personal") / "run"
    sizes = {"model": "mlp-8", "architectures": "mlp-8,mlp-12", "clients_per_round": 4}
    pipelines.train(clinics, out, method="pfedmoe", rounds=12, pretrain_steps=0, **sizes)
    return out


@pytest.fixture
def export_notice():
    """What an export writes to standard error. The lock leaves ML Metadata out on Python 3.12."""
    if lineage.is_installed():
        return ""
    return (
        "ML Metadata is not installed (see Installing in the README), so no lineage was recorded.\n"
    )


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`. It must fail with one line, and change nothing there or in `also`."""
    monkeypatch.chdir(tmp_path)

    def run(line, *also):
        def everything():
            return sorted(tmp_path.rglob("*")), [*map(files.snapshot, (tmp_path, *also))]

        before = everything()
        capsys.readouterr()
        assert main(line.split()) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert everything() == before
        return message

    return run
