import errno
import gc
import json
import os
import shutil
import sys
import threading

import pytest
from rich.progress import ProgressSample

import pipelines
from pipelines.cli.main import main
from pipelines.runs.checkpoint import ClientStates
from pipelines.runs.run import Run
from pipelines.training import monitoring
from pipelines.training.driver import Driver
from support import files, processes

TINY = {"model": "mlp-4", "pretrain_steps": 0, "clients_per_round": 2}


def test_a_run_that_is_killed_again_and_again_ends_as_an_uninterrupted_one(digits, tmp_path):
    script = processes.ROOT / "benchmarks" / "kills.py"
    words = ["--methods", "scaffold", "--kills", 3, "--rounds", 20]
    done = processes.run(sys.executable, script, digits, "--out", tmp_path / "runs", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("| scaffold | 3 |")


def test_after_a_full_disk_and_a_damaged_state_a_run_ends_as_it_would_have(
    clinics, tmp_path, monkeypatch, capsys
):
    options = {"method": "scaffold", "rounds": 6, "checkpoint_every": 2, **TINY}
    whole, run = pipelines.train(clinics, tmp_path / "whole", **options), tmp_path / "run"

    def fsync(_):
        if any(run.glob("checkpoints/.0000006.*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert (
            main(
                ["train", str(clinics), f"--out={run}", *(f"--{k}={v}" for k, v in options.items())]
            )
            == 2
        )
    assert "Free some space, and continue with --resume." in capsys.readouterr().err
    next(run.glob("clients/*/*-4-*")).write_bytes(b"")
    assert Run(run).checkpoint_to_resume().round == 2
    assert pipelines.train(clinics, run, resume=True)["weights_sha256"] == whole["weights_sha256"]
    ours, theirs = (
        {path.relative_to(top) for path in top.glob("c*/**/*")} for top in (run, tmp_path / "whole")
    )
    assert ours == theirs  # no stray checkpoint, draft or state


def test_a_checkpoint_is_written_during_the_next_round_and_its_error_ends_the_run(
    clinics, tmp_path, monkeypatch
):
    options = {"method": "fedavg", "rounds": 6, "checkpoint_every": 2, "validate_every": 2, **TINY}
    in_turn = pipelines.train(clinics, tmp_path / "in_turn", log_clients=True, **options)
    began, run_round, commit = threading.Event(), Driver._round, Run.commit

    def watched(driver, state, number, seen):
        if number == 5:
            began.set()
        return run_round(driver, state, number, seen)

    def failing(run, state, history, *others):
        if history[-1]["round"] == 4 and began.wait(60):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        commit(run, state, history, *others)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Driver, "_round", watched)
        patch.setattr(Run, "commit", failing)
        pipelines.train(clinics, tmp_path / "run", **options)
    assert Run(tmp_path / "run").checkpoint_to_resume().round == 2
    resumed = pipelines.train(clinics, tmp_path / "run", resume=True)
    assert resumed["weights_sha256"] == in_turn["weights_sha256"]
    ours, theirs = (files.read_csv(tmp_path / name / "metrics.csv") for name in ("run", "in_turn"))
    assert [row | {"seconds": 0} for row in ours] == [row | {"seconds": 0} for row in theirs]


def test_the_best_checkpoint_outlives_pruning_and_a_last_round_that_beat_it(tmp_path):
    scores = [0.1, 0.2, 0.7, None, 0.3, 0.4, 0.5, 0.9]
    history = [{"round": at, "validation_auc": score} for at, score in enumerate(scores)]
    manifest = {"options": {"method": "fedavg", "metric": "auc"}}
    run = Run.create(tmp_path / "run", manifest, start={}, fixed={}, state={}, row=history[0])

    def kept_after(*numbers):
        for number in numbers:
            run.commit({}, history[: number + 1], ClientStates(tmp_path, {}))
        return sorted(int(path.name) for path in (run.path / "checkpoints").iterdir())

    assert kept_after(1, 2, 3, 4, 5, 6) == [0, 2, 5, 6] and run.best_checkpoint().round == 2
    assert kept_after(7) == [0, 2, 6, 7] and run.best_checkpoint().round == 7


def test_the_best_round_can_be_exported(clinics, tmp_path):
    options = {"method": "fedavg", "learning_rate": 0.5, "validate_every": 2, **TINY}
    best = pipelines.train(clinics, tmp_path / "run", rounds=20, **options)["best_round"]
    assert 0 < best < 20
    shorter = pipelines.train(clinics, tmp_path / "shorter", rounds=best, **options)
    export = pipelines.inspect(pipelines.export(tmp_path / "run", tmp_path / "model", best=True))
    assert (export["rounds"], export["weights_sha256"]) == (best, shorter["weights_sha256"])


def test_an_option_that_is_newer_than_a_run_cannot_be_switched_on(
    routed_run, clinics, tmp_path, refused
):
    run = Run(shutil.copytree(routed_run, tmp_path / "run"))
    del run.manifest["options"]["patience"]
    (run.path / "manifest.json").write_text(json.dumps(run.manifest | {"version": 1}))
    message = refused(f"train {clinics} --out run --resume --patience 3")
    assert "patience is None there and 3 here" in message


def test_a_run_stops_only_when_five_rounds_in_a_row_fail_or_all_of_them():
    fine, wild = {"examples": 9, "loss": 2.0}, {"examples": 9, "loss": 1e9}
    lost, idle = {"examples": 0, "loss": 0.0, "rejected_updates": 2}, {"examples": 0, "loss": 0.0}
    monitoring.require_progress([{}, *[lost] * 4, fine, *[lost] * 4, *[idle] * 9], last=True)
    monitoring.require_progress([{}, lost], last=False)
    for history, last in (
        ([{}, fine, wild, wild, idle, lost, lost, lost], False),
        ([{}, lost], True),
    ):
        with pytest.raises(pipelines.InputError, match="lower --learning_rate"):
            monitoring.require_progress(history, last=last)


def test_a_thousand_rounds_leave_no_objects_behind_and_the_devices_are_named(
    clinics, tmp_path, monkeypatch, capsys
):
    alive, original = {}, Driver._round

    def counted(self, state, number, visited):
        if number in (100, 1000):
            gc.collect()
            # The progress bar keeps its last 1,000 samples.
            alive[number] = sum(type(item) is not ProgressSample for item in gc.get_objects())
        return original(self, state, number, visited)

    monkeypatch.setattr(Driver, "_round", counted)
    flags = "--method fedavg --model mlp-4 --pretrain_steps 0 --clients_per_round 1 --rounds 1000 --validate_every 500 --checkpoint_every 500"
    assert main(["train", str(clinics), f"--out={tmp_path / 'run'}", *flags.split()]) == 0
    assert alive[1000] - alive[100] < 90
    assert len(files.read_csv(tmp_path / "run" / "metrics.csv")) == 1001
    assert "Training fedavg on CPU:0." in capsys.readouterr().err
