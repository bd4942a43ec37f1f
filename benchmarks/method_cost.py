"""What the methods cost in time and memory. Contenders take turns in one run.

python benchmarks/method_cost.py STAGE... --fashion fashion_mnist.npz --out runs
"""

import collections
import statistics
import subprocess
import sys
import time
import unittest.mock
from collections.abc import Callable
from typing import Any

import numpy as np
from partition_speed import FEDWEAVE
from study import header, row, run_stages

import pipelines
import tff_algos
from keras_models.architectures.spec import ModelSpec
from tff_algos.runtime.engine import graphs

SHAPE = (28, 28, 1)
# A summary's own peak is from before the final evaluation.
_TRAIN_AND_PRINT_PEAK = """
import sys, pipelines
pipelines.train(*sys.argv[1:], method="fedavg", rounds=2, pretrain_steps=0, resume=True)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def images(given: Any, clients: int, each: int) -> list[tuple[np.ndarray, np.ndarray]]:
    arrays, count = np.load(given.fashion), clients * each
    x = arrays["x_train"][:count].reshape(-1, *SHAPE).astype(np.float32) / 255 - 0.5
    return list(
        zip(np.split(x, clients), np.split(arrays["y_train"][:count], clients), strict=True)
    )


def take_turns(rounds: dict[Any, Callable[[], Any]], turns: int) -> dict[Any, float]:
    """The median seconds of each, after a turn to warm up."""
    seconds = collections.defaultdict(list)
    for _ in range(turns + 1):
        for name, run in rounds.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[1:]) for name, own in seconds.items()}


def one_round(process: Any, cohort: list[Any]) -> Callable[[], Any]:
    state = process.initialize()
    return lambda: process.next(state, cohort)


def lss(given: Any) -> None:
    """One client of 640 images, in batches of 64: 40 steps of Adam on the `cnn`."""
    tff_algos.use_local_runtime(1)
    model_fn, (rows,) = ModelSpec("cnn", SHAPE, 10).build, images(given, 1, 640)

    def local(epochs: int) -> Any:
        return tff_algos.LocalOptions(local_epochs=epochs, batch_size=64, optimizer="adam")

    processes = {"plain": tff_algos.build_fedavg(model_fn, local=local(4))}
    for name, options in (("LSS without diversity", {"diversity": 0}), ("LSS", {})):
        own = tff_algos.LssOptions(**options)
        processes[name] = tff_algos.build_lss(model_fn, options=own, local=local(1))
    found = take_turns({n: one_round(p, [p.client(rows, id=0)]) for n, p in processes.items()}, 15)
    header("step", "ms", "of a plain step")
    for name, seconds in found.items():
        row(name, f"{seconds * 25:.1f}", f"{seconds / found['plain']:.2f}×")


def experts(given: Any) -> None:
    """DDOME with K = 2 and the `mlp`: five anchors and five ordinary clients of 512 images."""
    tff_algos.use_local_runtime()
    model, data, rounds = ModelSpec("mlp", SHAPE, 10).build(), images(given, 10, 512), {}
    for count in (5, 50):
        options = tff_algos.DdomeOptions(experts=count, top_k=2)
        process = tff_algos.build_ddome(lambda: model, model, data[0][0], options=options)
        cohort = [process.client(r, id=n, anchor=n if n < 5 else None) for n, r in enumerate(data)]
        rounds[count] = one_round(process, cohort)
    found = take_turns(rounds, 20)
    header("M", "seconds a round", "bytes down")
    for count, seconds in found.items():
        row(count, f"{seconds:.3f}", f"{rounds[count]().metrics['bytes_down']:,}")


def cohorts(given: Any) -> None:
    """FedAvg with the `mlp`, on clients of 40 images that are loaded as their turn comes."""
    tff_algos.use_local_runtime()
    process, data = tff_algos.build_fedavg(ModelSpec("mlp", SHAPE, 10).build), images(given, 10, 40)
    header("cohort", "ms a client", "peak MB")
    for size in (10, 100, 1000):
        cohort = [lambda n=n: process.client(data[n % 10], id=n) for n in range(size)]
        seconds = take_turns({size: one_round(process, cohort)}, max(3, 300 // size))[size]
        row(f"{size:,}", f"{1000 * seconds / size:.2f}", _peak_megabytes())


def overhead(given: Any) -> None:
    """A DDOME round on one worker, over the CPU time inside the graph that trains. It has five
    anchors and five ordinary clients of 512 images, and K = 2 of five `mlp`s."""
    tff_algos.use_local_runtime(1)
    model, data = ModelSpec("mlp", SHAPE, 10).build(), images(given, 10, 512)
    options = tff_algos.DdomeOptions(experts=5, top_k=2)
    process = tff_algos.build_ddome(lambda: model, model, data[0][0], options=options)
    cohort = [process.client(r, id=n, anchor=n if n < 5 else None) for n, r in enumerate(data)]
    run, call, inside = one_round(process, cohort), graphs.Graph.__call__, collections.Counter()

    def timed(graph: graphs.Graph, argument: Any) -> Any:
        started, result = time.process_time(), call(graph, argument)
        inside[graph] += time.process_time() - started
        return result

    run()
    with unittest.mock.patch.object(graphs.Graph, "__call__", timed):
        started = time.process_time()
        for _ in range(20):
            run()
        print(f"{(time.process_time() - started) / max(inside.values()):.2f}×")


def _populations(given: Any, method: str, counts: tuple[int, ...], *flags: str) -> None:
    """Each run is a process of its own. A client has 20 rows of 16 numbers."""
    header("clients", "seconds a round", "peak MB")
    for count in counts:
        file, random = given.out / f"numbers-{count}.npz", np.random.default_rng(0)
        np.savez(
            file, x=random.normal(size=(20 * count, 16)), y=random.integers(4, size=20 * count)
        )
        held_out = {"unseen_clients": 10, "validation_clients": 10, "server_share": 0}
        data = given.study.data(file, scheme="iid", clients=count, **held_out)
        out = given.out / f"population-{time.time_ns()}"
        command = [FEDWEAVE, "train", data, "--out", out, "--method", method, *flags]
        subprocess.run(command, check=True, capture_output=True)
        found = pipelines.inspect(out)["summary"]
        row(f"{count:,}", f"{found['seconds_per_round']:.4f}", found["peak_megabytes"])


def classes(given: Any) -> None:
    """FedAvg on 20,000 random rows of 20 features, with 200 and with 2,000 classes."""
    header("classes", "parameters", "peak MB", "summary.json, kB")
    x = np.random.default_rng(0).integers(256, size=(20_000, 4, 5, 1), dtype=np.uint8)
    for count in (200, 2000):
        file, run = given.out / f"classes-{count}.npz", given.out / f"classes-{count}"
        np.savez(file, x=x, y=np.arange(len(x)) % count)
        data = given.study.data(file, scheme="iid")
        command = [sys.executable, "-c", _TRAIN_AND_PRINT_PEAK, data, run]
        peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) // 1024
        size = ModelSpec("mlp", x.shape[1:], count).build().count_params()
        row(count, f"{size:,}", peak, (run / "summary.json").stat().st_size // 1000)


def personal(given: Any) -> None:
    _populations(given, "pfedmoe", (200, 2000))


def _peak_megabytes() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


if __name__ == "__main__":
    run_stages(__doc__, [lss, experts, cohorts, overhead, classes, personal], "fashion")
