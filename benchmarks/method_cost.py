"""What the methods cost in time and memory. Where it can, it lets the contenders take turns.

python benchmarks/method_cost.py STAGE --help
"""

import collections
import csv
import resource
import statistics
import tempfile
import time
import unittest.mock
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import FEDWEAVE, header, measure, partitioned, row, run_stage, take_turns

import pipelines
import tff_algos
from keras_models.architectures.spec import ModelSpec
from tff_algos.runtime.engine import interpreter

SHAPE = (28, 28, 1)
PROTOTYPE_WIDTHS = {2: (16, 200), 3: (16, 66, 200), 6: (16, 32, 66, 100, 150, 200)}


def images(fashion: Path, clients: int, rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the first images of Fashion-MNIST, as clients of `rows` rows."""
    arrays, count = np.load(fashion), clients * rows
    x = arrays["x_train"][:count].reshape(-1, *SHAPE).astype(np.float32) / 255 - 0.5
    y = arrays["y_train"][:count]
    return list(zip(np.split(x, clients), np.split(y, clients), strict=True))


def one_round(process: Any, cohort: list[Any]) -> Callable[[], Any]:
    state = process.initialize()
    return lambda: process.next(state, cohort)


def ddome_round(fashion: Path, experts: int) -> Callable[[], Any]:
    """Returns a round with K = 2 `mlp`s, five anchors and five other clients of 512 images."""
    model, data = ModelSpec("mlp", SHAPE, 10).build(), images(fashion, 10, 512)
    options = tff_algos.DdomeOptions(experts=experts, top_k=2)
    process = tff_algos.build_ddome(lambda: model, model, data[0][0], options=options)
    cohort = [
        process.client(rows, id=n, anchor=n if n < 5 else None) for n, rows in enumerate(data)
    ]
    return one_round(process, cohort)


def train_command(data: Path, out: Path, flags: str) -> tuple[Path, dict[str, Any], int]:
    """Trains in a new process. Returns the run, its summary, and the process's peak megabytes."""
    run = Path(tempfile.mkdtemp(dir=out))
    _, peak = measure(FEDWEAVE, "train", data, "--out", run, *flags.split())
    return run, pipelines.inspect(run)["summary"], peak


def lss(fashion: Path) -> None:
    """Times a step of LSS against a plain one: 40 steps of Adam on the cnn, in batches of 64."""
    tff_algos.use_local_runtime(1)
    model_fn, (rows,) = ModelSpec("cnn", SHAPE, 10).build, images(fashion, 1, 640)

    def local(epochs: int) -> Any:
        return tff_algos.LocalOptions(local_epochs=epochs, batch_size=64, optimizer="adam")

    processes = {"plain": tff_algos.build_fedavg(model_fn, local=local(4))}
    for name, changes in (("LSS without diversity", {"diversity": 0}), ("LSS", {})):
        options = tff_algos.LssOptions(**changes)
        processes[name] = tff_algos.build_lss(model_fn, options=options, local=local(1))
    medians = take_turns(
        {n: one_round(p, [p.client(rows, id=0)]) for n, p in processes.items()}, 15
    )
    header("step", "ms", "of a plain step")
    for name, seconds in medians.items():
        row(name, f"{seconds * 25:.1f}", f"{seconds / medians['plain']:.2f}×")


def experts(fashion: Path) -> None:
    """Times a DDOME round with 5 and with 50 experts."""
    tff_algos.use_local_runtime()
    rounds = {count: ddome_round(fashion, count) for count in (5, 50)}
    header("M", "seconds a round", "bytes down")
    for count, seconds in take_turns(rounds, 20).items():
        row(count, f"{seconds:.3f}", f"{rounds[count]().metrics['bytes_down']:,}")


def overhead(fashion: Path) -> None:
    """Divides a DDOME round's CPU time on one worker by that inside the graph that trains."""
    tff_algos.use_local_runtime(1)
    run, call, inside = ddome_round(fashion, 5), interpreter.Graph.__call__, collections.Counter()

    def timed(graph: interpreter.Graph, argument: Any) -> Any:
        started, result = time.process_time(), call(graph, argument)
        inside[graph] += time.process_time() - started
        return result

    run()
    with unittest.mock.patch.object(interpreter.Graph, "__call__", timed):
        started = time.process_time()
        for _ in range(20):
            run()
        print(f"{(time.process_time() - started) / max(inside.values()):.2f}×")


def cohorts(fashion: Path) -> None:
    """Measures FedAvg's mlp on cohorts of 10 to 1,000, whose clients are loaded in their turn."""
    tff_algos.use_local_runtime()
    process = tff_algos.build_fedavg(ModelSpec("mlp", SHAPE, 10).build)
    data = images(fashion, 10, 40)
    header("cohort", "ms a client", "peak MB")
    for size in (10, 100, 1000):
        cohort = [lambda n=n: process.client(data[n % 10], id=n) for n in range(size)]
        seconds = take_turns({size: one_round(process, cohort)}, max(3, 300 // size))[size]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        row(f"{size:,}", f"{1000 * seconds / size:.2f}", peak)


def groups(data: Path, out: Path) -> None:
    """Measures DDOME with 16 and 1,024 experts in groups, on the dataset of experts_images.toml."""
    flags = "--method ddome --rounds 40 --top_k 1 --anchors dataset --anchor_share 0"
    flags += " --pretrain_steps 0 --workers 1"
    header("experts", "groups", "a client's kB a round", "ms a round")
    for count in (4, 32):
        run, _, _ = train_command(data, out, f"{flags} --experts {count**2} --groups {count}")
        with (run / "metrics.csv").open() as file:
            rounds = list(csv.DictReader(file))[-20:]
        traffic = (int(metrics["bytes_down"]) + int(metrics["bytes_up"]) for metrics in rounds)
        sent = statistics.median(traffic) / 10  # a round has ten clients
        seconds = statistics.median(float(metrics["seconds"]) for metrics in rounds)
        row(count**2, count, f"{sent / 1e3:.0f}", f"{1e3 * seconds:.0f}")


def takfl(data: Path, out: Path) -> None:
    """Measures TAKFL beside FedDF, with 2, 3 and 6 prototypes and two clients of each a round."""
    header("prototypes", "method", "seconds a round", "peak MB")
    for count, widths in PROTOTYPE_WIDTHS.items():
        flags = f"--rounds 5 --pretrain_steps 0 --clients_per_round {2 * count} --prototypes "
        flags += ",".join(f"mlp-{width}" for width in widths)
        for method in ("feddf", "takfl"):
            _, summary, peak = train_command(data, out, f"--method {method} {flags}")
            row(count, method, f"{summary['seconds_per_round']:.2f}", peak)


def personal(out: Path) -> None:
    """Measures pFedMoE with 200 and 2,000 clients, each of 20 made-up rows of 16 numbers."""
    held_out = {"unseen_clients": 10, "validation_clients": 10, "server_share": 0}
    header("clients", "seconds a round", "peak MB")
    for count in (200, 2000):
        file, random = out / f"numbers-{count}.npz", np.random.default_rng(0)
        x, y = random.normal(size=(20 * count, 16)), random.integers(4, size=20 * count)
        np.savez(file, x=x, y=y)
        data = partitioned(file, file.with_suffix(""), scheme="iid", clients=count, **held_out)
        _, summary, _ = train_command(data, out, "--method pfedmoe")
        row(f"{count:,}", f"{summary['seconds_per_round']:.4f}", summary["peak_megabytes"])


def classes(out: Path) -> None:
    """Measures FedAvg with 200 and 2,000 classes, on 20,000 random rows of 20 features."""
    x = np.random.default_rng(0).integers(256, size=(20_000, 4, 5, 1), dtype=np.uint8)
    header("classes", "parameters", "peak MB", "summary.json, kB")
    for count in (200, 2000):
        np.savez(file := out / f"classes-{count}.npz", x=x, y=np.arange(len(x)) % count)
        data = partitioned(file, file.with_suffix(""), scheme="iid")
        run, _, peak = train_command(data, out, "--method fedavg --rounds 2 --pretrain_steps 0")
        size = ModelSpec("mlp", x.shape[1:], count).build().count_params()
        row(count, f"{size:,}", peak, (run / "summary.json").stat().st_size // 1000)


if __name__ == "__main__":
    run_stage(__doc__, lss, experts, overhead, cohorts, groups, takfl, personal, classes)
