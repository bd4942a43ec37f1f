import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

import pipelines
from pipelines.data import storage
from pipelines.data.job import stage
from pipelines.data.job.draft import Draft, new_draft
from support import files, processes, remote
from tfx_artifacts.store import folders

BY_CLINIC = {"label": "outcome", "client_column": "clinic", "anchors": 3}
FLAGS = [f"--{name}={value}" for name, value in BY_CLINIC.items()]


@pytest.fixture(autouse=True)
def empty_bucket():
    remote.OBJECTS.clear()


@pytest.mark.parametrize("name", ["mine", "run[1]"])
def test_a_folder_with_markers_and_files_is_not_taken_for_empty(clinics_file, name):
    remote.OBJECTS.update({f"mock://b/{name}/{at:03}/": b"" for at in range(150)})
    remote.OBJECTS[f"mock://b/{name}/notes.txt"] = b"keep"
    before = dict(remote.OBJECTS)
    with pytest.raises(pipelines.InputError, match="holds files already"):
        pipelines.partition(clinics_file, f"mock://b/{name}", **BY_CLINIC)
    assert before == remote.OBJECTS


def test_a_failed_job_removes_its_own_files_and_none_that_arrived_meanwhile(
    clinics_file, monkeypatch
):
    others = {"mock://b/out/": b"", "mock://b/out/parts/mine.txt": b"1", "mock://b/out/a.csv": b"2"}

    def fail(*_):
        assert any(path.endswith(".parquet") for path in remote.OBJECTS)
        remote.OBJECTS.update(others)
        raise pipelines.InputError("late fault")

    monkeypatch.setattr(folders, "versioned", fail)
    with pytest.raises(pipelines.InputError, match="late fault"):
        pipelines.partition(clinics_file, "mock://b/out", **BY_CLINIC)
    assert others == remote.OBJECTS


def test_the_second_job_in_a_bucket_is_told_so_and_removes_nothing_of_the_first():
    out = storage.locate("mock://b/out")
    second = Draft(out, out)
    with new_draft(out):
        remote.OBJECTS["mock://b/out/clients.json"] = b"[]"
        before = dict(remote.OBJECTS)
        with pytest.raises(pipelines.InputError, match="Another job is writing mock://b/out"):
            second.claim()
        second.discard()
        assert before == remote.OBJECTS


def test_the_loser_of_a_race_on_a_disk_is_told_so(tmp_path):
    out = tmp_path / "out"
    refusal = pytest.raises(pipelines.InputError, match="Another process wrote")
    with refusal, new_draft(out), new_draft(out) as winner:
        (winner.folder / "file").write_text("first")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "file"]


def test_a_runner_may_repeat_every_step_and_task(clinics_file, clinics, tmp_path, monkeypatch):
    attempt = stage._attempt
    monkeypatch.setattr(stage, "_attempt", lambda task: [attempt(task), attempt(task)][1])
    out = pipelines.partition(clinics_file, tmp_path / "out", **BY_CLINIC)
    assert files.snapshot(out) == files.snapshot(clinics)


def test_a_commit_may_be_repeated(tmp_path):
    draft = Draft(tmp_path / "out", tmp_path / ".draft")
    draft.scratch.mkdir(parents=True)
    (draft.folder / "file").touch()
    draft.commit()
    draft.commit()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "file"]


def test_a_missing_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.storage", None)
    assert "Install fedweave[gcs]" in refused("inspect gs://bucket/data")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_partition_leaves_nothing_and_prints_no_traceback(tmp_path, number):
    header, *rows = files.clinic_rows()
    table = files.write_csv(tmp_path / "in.csv", [header, *rows * 200])
    command = [processes.FEDWEAVE, "partition", table, "--out", tmp_path / "out", *FLAGS]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # background jobs ignore SIGINT
    ) as process:
        while process.poll() is None and not any(tmp_path.glob(".out.*/*/scratch/*")):
            time.sleep(0.02)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + number
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.parametrize("command", ["partition", "export"])
def test_a_failed_write_names_its_file(command, clinics_file, routed_run, tmp_path):
    source = [clinics_file, *FLAGS] if command == "partition" else [routed_run]
    done = processes.run(
        *(processes.FEDWEAVE, command, *source, "--out", tmp_path / "out"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    (message,) = done.stderr.splitlines()
    assert f"{tmp_path}/out/" in message
    assert "File too large" in message
    assert done.returncode == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")
def test_a_real_s3_server_gets_a_dataset_and_keeps_the_users_files(tmp_path):
    if not processes.can_isolate():
        pytest.skip("SeaweedFS runs only in a network namespace of its own")
    script = processes.ROOT / "tests" / "support" / "on_s3.py"
    done = processes.run(sys.executable, script, tmp_path, isolated=True)
    assert done.returncode == 0, done.stderr
