import functools
import logging
import os
import threading
import time

import pipelines
from pipelines.experiments import compare, processes, sweep

# Says that it has started, and ends when it gets a job.
FRAGILE = """
import sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
connection.send(None)
connection.recv_bytes()
"""


def test_another_process_trains_what_this_one_would(clinics, tmp_path, monkeypatch, caplog):
    def study(out, workers):
        quick = {"model": "mlp-4", "rounds": 3, "pretrain_steps": 0, "vary": "training", "seeds": 2}
        methods = "fedavg,twin:fedavg"
        found = pipelines.compare(
            clinics, tmp_path / out, methods=methods, workers=workers, **quick
        )
        runs = {path.name: path for path in (tmp_path / out / "runs").iterdir()}
        weights = {n: pipelines.inspect(runs[n])["summary"]["weights_sha256"] for n in runs}
        return found["variants"], found["failures"], weights

    def after_the_other(folder, *arguments, tested=sweep.tested):
        deadline = time.monotonic() + 120
        while not [*folder.glob("runs/*")]:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return tested(folder, *arguments)  # both want the same run, so this one must wait

    monkeypatch.setattr(compare, "_RUNS_FOR_A_PROCESS", 1)
    variants, failures, weights = study("one", 1)
    monkeypatch.setattr(sweep, "tested", after_the_other)
    monkeypatch.setattr(logging.getLogger("fedweave"), "propagate", True)
    with caplog.at_level(logging.INFO, "fedweave"):
        shared, *others = study("two", 2)
    assert others == [failures, weights] and len(weights) == 2 and not failures
    assert [v["repeats"] for v in shared.values()] == [v["repeats"] for v in variants.values()]
    assert "[2 of 4] twin, seed 0" in [
        r.message for r in caplog.records if r.process != os.getpid()
    ]


def test_the_job_of_a_process_that_dies_is_done_by_this_one(monkeypatch):
    begun, done, other_has_one = [], {}, threading.Event()

    def begin(key):
        begun.append(key)
        if threading.current_thread() is threading.main_thread():
            return lambda: other_has_one.wait(60) and key
        other_has_one.set()
        return functools.partial(print)

    monkeypatch.setattr(processes, "_PROGRAM", FRAGILE)
    with processes.Processes(2) as both:
        both.run(processes.Jobs([("a",), ("b",)], begin, done.__setitem__))
    assert done == {("a",): ("a",), ("b",): ("b",)} and len(begun) == 3


def test_only_long_studies_of_built_in_dense_models_get_more_processes(clinics):
    def count(runs=100, cores=3, **options):
        variants = [compare.Variant("", {"method": "fedavg", **options}, [{}])]
        return compare._process_count(variants, compare.Dataset(clinics), runs, cores)

    assert (count(), count(runs=24), count(runs=23), count(cores=1)) == (3, 2, 1, 1)
    assert count(runtime="ray") == count(loss="hinge") == 1
