"""What the benchmark scripts share: their command line, timing, and printing tables."""

import argparse
import collections
import inspect
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pipelines

FEDWEAVE = Path(sys.executable).with_name("fedweave")
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_stage(description: str | None, *stages: Callable[..., None]) -> None:
    """Calls the function that the command line names. Each of its parameters is a path flag."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="STAGE")
    for stage in stages:
        summary = (stage.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(stage.__name__, help=summary, description=stage.__doc__)
        command.set_defaults(stage=stage)
        for name in inspect.signature(stage).parameters:
            command.add_argument(f"--{name}", type=Path, required=True)
    arguments = vars(parser.parse_args())
    if "out" in arguments:
        arguments["out"].mkdir(parents=True, exist_ok=True)
    arguments.pop("stage")(**arguments)


def partitioned(file: Path, out: Path, **options: Any) -> Path:
    """Partitions `file` into `out`, unless an earlier call did."""
    return out if out.exists() else pipelines.partition(file, out, **options)


def take_turns(
    contenders: dict[Any, Callable[[], Any]],
    turns: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Any, float]:
    """Returns each contender's median seconds. They take turns, after one turn to warm up."""
    seconds = collections.defaultdict(list)
    for _ in range(turns + 1):
        for name, call in contenders.items():
            started = clock()
            call()
            seconds[name].append(clock() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def measure(*command: object) -> tuple[float, int]:
    """Runs a command. Returns its seconds, and the peak megabytes of its largest process."""
    # A child's peak counts its parent's memory, so a small process starts the command.
    launcher = [sys.executable, "-c", _MEASURE, *map(str, command)]
    done = subprocess.run(launcher, stdout=subprocess.PIPE, check=True)
    seconds, kilobytes = done.stdout.split()
    return float(seconds), int(kilobytes) >> 10


def mean_percent(shares: Iterable[float]) -> str:
    return f"{100 * statistics.fmean(shares):.1f}"


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
