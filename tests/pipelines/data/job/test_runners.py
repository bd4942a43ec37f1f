import runpy
import sys

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import pipelines
from pipelines.data import ReadDataset, ReadExamples, WriteDataset
from pipelines.data.dataset import SHARES, Dataset
from support import files, processes, remote

BY_CLINIC = {"label": "outcome", "client_column": "clinic", "anchors": 3}
FLAGS = [f"--{name}={value}" for name, value in BY_CLINIC.items()]


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    """Several files with a bad row, so that every step has tasks, and their dataset on one worker."""
    folder, (header, *rows) = tmp_path_factory.mktemp("scattered"), files.clinic_rows()
    rows[100][1] = "forty"
    for at in range(6):
        files.write_table(folder / "in" / f"{at}.csv", [header, *rows[at::6]])
    out = pipelines.partition(folder / "in", folder / "out", max_rejects=1, **BY_CLINIC)
    return [processes.FEDWEAVE, "partition", folder / "in", "--max_rejects=1", *FLAGS], out


def test_two_worker_processes_write_the_same_bytes(scattered, tmp_path):
    command, expected = scattered
    workers = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    done = processes.run(*command, "--out", tmp_path, "--", *workers, isolated=True)
    assert done.returncode == 0, done.stderr
    assert files.snapshot(tmp_path) == files.snapshot(expected)


def test_two_dask_workers_without_tensorflow_write_the_same_bytes(scattered, tmp_path):
    command, expected = scattered
    cluster = sys.executable, processes.ROOT / "tests" / "support" / "cluster.py"
    done = processes.run(*cluster, *command, "--out", tmp_path, "--", isolated=True)
    assert done.returncode == 0, done.stderr
    assert [int(tasks) > 0 for tasks in done.stdout.split()] == [True, True]
    assert files.snapshot(tmp_path) == files.snapshot(expected)


def test_input_and_output_may_lie_on_any_of_beams_file_systems(clinics, tmp_path):
    header, *rows = files.typed_clinic_rows(600)
    for at, name in enumerate(["a.csv.gz", "b.parquet", "c.xlsx"]):
        path = files.write_table(tmp_path / name, [header, *rows[200 * at :][:200]])
        remote.OBJECTS[f"mock://bucket/in/{name}"] = path.read_bytes()
    before = set(remote.OBJECTS)
    with pytest.raises(pipelines.InputError, match="leaves none to train"):
        pipelines.partition("mock://bucket/in", "mock://bucket/out", unseen_clients=12, **BY_CLINIC)
    assert set(remote.OBJECTS) == before

    out = pipelines.partition("mock://bucket/in/*.*", "mock://bucket/out", **BY_CLINIC)
    found = pipelines.inspect("mock://bucket/out")
    assert found["fingerprint"] == Dataset(clinics).manifest["fingerprint"]
    assert found["inputs"][0]["path"] == "mock://bucket/in/a.csv.gz"
    assert set(remote.OBJECTS) - before == {f"{out}/{name}" for name in files.snapshot(clinics)}
    assert (Dataset(out).read(3).rows == Dataset(clinics).read(3).rows).all()
    with pytest.raises(pipelines.InputError, match="holds files already"):
        pipelines.partition("mock://bucket/in", "mock://bucket/out", **BY_CLINIC)


def test_a_written_dataset_holds_the_examples_whatever_their_order_of_arrival(tmp_path, random):
    examples = [
        {
            "x": random.integers(256, size=(3, 3), dtype=np.uint8),
            "y": at % 2,
            "site": "ab"[at % 3 > 0],
        }
        for at in range(30)
    ]
    with beam.Pipeline("FnApiRunner") as pipeline:
        for name, ordered in (("a", examples), ("b", examples[::-1])):
            write = WriteDataset(tmp_path / name, shards=2, client_column="site", server_share=0)
            _ = pipeline | name >> beam.Create(ordered) | f"write {name}" >> write
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    assert files.snapshot(tmp_path / "a") == files.snapshot(tmp_path / "b")
    with beam.Pipeline("FnApiRunner") as pipeline:
        shares = [pipeline | share >> ReadDataset(tmp_path / "a", share=share) for share in SHARES]
        found = (
            shares
            | beam.Flatten()
            | beam.MapTuple(lambda site, example: (site, example["y"], example["x"].tobytes()))
        )
        assert_that(
            found,
            equal_to(
                [
                    (example["site"], str(example["y"]), example["x"].tobytes())
                    for example in examples
                ]
            ),
        )


def test_a_fault_fails_the_users_job_and_leaves_nothing(clinics_file, tmp_path):
    with pytest.raises(Exception, match="only one class"), beam.Pipeline("FnApiRunner") as pipeline:
        rows = pipeline | ReadExamples(clinics_file, label="outcome")
        ill = rows | beam.Filter(lambda row: row["outcome"] == "ill")
        _ = ill | WriteDataset(tmp_path / "out", shards=1, label="outcome")
    assert not list(tmp_path.iterdir())


def test_the_example_beam_job_runs(tmp_path, monkeypatch, capsys):
    rows = files.clinic_rows(120)
    rows[1][1] = "999"
    words = [
        files.write_csv(tmp_path / "in.csv", rows),
        tmp_path / "out",
        "outcome",
        "clinic",
        "Age (years)",
    ]
    monkeypatch.setattr(sys, "argv", ["", *map(str, words)])
    runpy.run_path(processes.ROOT / "examples" / "beam_job.py")
    dataset = Dataset(tmp_path / "out")
    assert dataset.manifest["examples"] == sum(18 <= int(row[1]) <= 110 for row in rows[1:])
    number = dataset.numbers("train")[0]
    mean = dataset.read(number).inputs["age_years"].astype(float).mean()
    assert f"{dataset.clients[number]['id']}: mean age {mean:.1f}" in capsys.readouterr().out
