"""Runs the programs of `gpu_lower.py` on a GPU, checks them, and times them beside pfl.

    python benchmarks/speed/gpu_race.py tiny cnn resnet18 --fashion F.npz --cifar C.npz \\
        --programs DIR

It needs JAX, PyTorch, pfl and psutil, but neither TensorFlow nor fedweave. JAX only compiles and
launches the programs. Both sides keep rows and weights on the GPU, and have it to themselves while
they are timed. pfl's processes listen on every interface, so run it as race.py says.
"""

import argparse
import functools
import gzip
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from race import HERE, Contender
from workloads import WORKLOADS, Rows, distance, drawn_weights, load, sampled

WARM_UP, ROUNDS = 5, 30
Arrays = list[jax.Array]


@functools.cache
def compiled(program: str, precision: str) -> Callable[[Arrays], Arrays]:
    if precision == "tf32":
        program = program.replace("HIGHEST", "DEFAULT")
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    return backend.get_backend().compile_and_load(program, jax.devices()[:1], options).execute


def round_of(plan: Any, clients: list[Rows], precision: str) -> Callable[[int, Arrays], Arrays]:
    """Returns a function from a round's number and the weights to the next weights."""
    steps = [compiled(program, precision) for program in plan["blocks"]]
    server = compiled(plan["server"], precision)
    blocks = [
        [np.int32(ids), *(np.concatenate([clients[id][part] for id in ids]) for part in (0, 1))]
        for ids in plan["groups"]
    ]
    blocks = jax.device_put(blocks)

    def run(number: int, weights: Arrays) -> Arrays:
        shared, uploads = [jax.device_put(np.int32(number)), *weights], []
        for step, block in zip(steps, blocks, strict=True):
            uploads += step(shared + block)[: len(weights) + 1]
        return jax.block_until_ready(server(weights + uploads))

    return run


def report(title: str, seconds: Sequence[float], accuracy: float, note: str = "") -> None:
    low, median, high = 1000 * np.percentile(seconds[WARM_UP:], [25, 50, 75])
    times = f"{median:.2f} | {low:.2f} to {high:.2f}"
    print(f"| {title} | {times} | {accuracy:.1%} | {note} |", flush=True)


def time_programs(name: str, path: str, given: argparse.Namespace) -> None:
    lowered = json.loads(gzip.decompress((given.programs / f"{name}.json.gz").read_bytes()))
    clients, (x, y) = load(name, path)
    start, expected = drawn_weights(lowered["moments"]), np.array(lowered["update"])
    for size in lowered["plans"] if given.blocks is None else given.blocks:
        started = time.perf_counter()
        run = round_of(lowered["plans"][size], clients, given.precision)
        compiling, weights = time.perf_counter() - started, jax.device_put(start)
        # Another round has other shuffles. Its error shows what the check would notice.
        error, control = (
            distance(sampled(start, run(number, weights)), expected)
            for number in (lowered["checked_round"], 0)
        )
        seconds = []
        for number in range(WARM_UP + ROUNDS):
            started = time.perf_counter()
            weights = run(number, weights)
            seconds.append(time.perf_counter() - started)
        (logits,) = compiled(lowered["logits"], given.precision)([*weights, jax.device_put(x)])
        errors = f"error {error:.1e}, rounding {lowered['rounding']:.1e}, control {control:.1e}"
        note = f"{errors}; compiled in {compiling:.0f} s"
        report(f"{name} | XLA, blocks of {size}", seconds, np.mean(np.argmax(logits, 1) == y), note)
        if not error < (10 * lowered["rounding"] if given.precision == "float32" else control / 2):
            sys.exit("The program's update is not that of fedweave's plain step.")


def time_pfl(name: str, path: str, given: argparse.Namespace) -> None:
    for setting in given.pfl_settings:
        processes, *flags = setting.split(",")
        command = [given.pfl, HERE / "on_pfl.py", "threads" if processes == "1" else "processes"]
        command += [name, path, "--processes", processes, "--precision", given.precision]
        with tempfile.TemporaryDirectory() as home:
            pfl = Contender([*map(str, command), *(f"--{flag}" for flag in flags)], home, None)
            try:
                pfl.answer()
                seconds = [pfl.ask("round") for _ in range(WARM_UP + ROUNDS)]
                report(f"{name} | pfl, {setting}", seconds, pfl.ask("accuracy"))
            finally:
                pfl.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    for flag in ("--fashion", "--cifar"):
        parser.add_argument(flag, help="the file that gpu_lower.py was given")
    parser.add_argument("--programs", type=Path, required=True, help="what gpu_lower.py wrote")
    parser.add_argument("--blocks", nargs="*", help="the block sizes to run. By default all")
    parser.add_argument("--precision", choices=("float32", "tf32"), default="tf32")
    parser.add_argument("--pfl", default=sys.executable, help="the Python of its environment")
    parser.add_argument(
        "--pfl_settings",
        nargs="*",
        default=["1,compile", "5,compile", "10", "10,channels_first"],
        help="each is a number of processes, and then any flags of on_pfl.py",
    )
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or little memory is left for pfl
    print(f"{jax.devices()[0].device_kind}, {arguments.precision}\n")
    print(
        "| workload | contender | round, ms | quartiles | accuracy | check |\n" + "|---" * 6 + "|"
    )
    for workload in arguments.workloads:
        data = vars(arguments).get(WORKLOADS[workload].data, "")
        time_programs(workload, data, arguments)
        time_pfl(workload, data, arguments)
