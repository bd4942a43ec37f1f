"""Kills training at random moments, resumes it, and compares it with an uninterrupted run.

    python benchmarks/kills.py DATA --out DIR [--methods ddome,takfl,lss,pfedmoe] [--kills 25]

DATA is a small dataset. One run is killed many times on its way: a fifth of the kills come while a
process starts, and the others a random time after a random round. Each life is forked from this
process, which has imported TensorFlow but run nothing. The status is 1 if any run differs.
"""

import argparse
import csv
import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

import pipelines.training.stage  # noqa: F401  (the import that every life would pay for)
from pipelines.cli.main import main as command

SHARED = (
    "--resume --model mlp-8 --pretrain_steps 0 --local_epochs 1 --clients_per_round 4 "
    "--checkpoint_every 2 --validate_every 5 --client_dropout 0.2 --stragglers 0.2"
)
METHOD_FLAGS = {
    "ddome": "--anchor_rounds 2 --top_k 2 --balance 0.1",
    "takfl": "--prototypes mlp-4,mlp-8 --server_momentum 0.5",
    "pfedmoe": "--architectures mlp-8",
}
MEASURED = ("seconds", "seconds_per_round", "peak_megabytes")


class Life:
    """One process of `fedweave train`, in a process group of its own."""

    def __init__(self, words: list[str], run: Path) -> None:
        self.run, self.status = run, None
        self.pid = os.fork()
        if not self.pid:
            os.setsid()
            log = os.open(f"{run}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for stream in (1, 2):
                os.dup2(log, stream)
            status = 70
            try:
                status = command([*words, "--out", str(run)])
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(status)

    def wait_for(self, number: int | None = None) -> None:
        """Waits until it has committed that round, or has ended."""
        while self.status is None and (number is None or committed(self.run) < number):
            time.sleep(0.005)
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None

    def end(self, how: signal.Signals) -> bool:
        """Sends the signal, and returns whether the process was still running."""
        if self.status is None:
            os.kill(self.pid, how)
        self.wait_for()
        if self.status not in (0, -how, 128 + how):
            sys.exit(f"Training ended with status {self.status}: see {self.run}.log")
        try:
            os.killpg(self.pid, 0)
        except ProcessLookupError:
            return self.status != 0
        sys.exit(f"A process of the group {self.pid} was left behind.")


def committed(run: Path) -> int:
    return max((int(path.name) for path in run.glob("checkpoints/[0-9]*")), default=-1)


def outcome(run: Path) -> tuple[Any, ...]:
    with (run / "metrics.csv").open() as file:
        rows = [json.loads((run / "summary.json").read_text()), *csv.DictReader(file)]
    return tuple({key: row[key] for key in row if key not in MEASURED} for row in rows)


def trial(method: str, arguments: argparse.Namespace) -> bool:
    words = ["train", str(arguments.data), "--method", method, "--rounds", str(arguments.rounds)]
    words += f"{SHARED} {METHOD_FLAGS.get(method, '')}".split()
    how, draws = (
        signal.Signals[f"SIG{arguments.signal}"],
        random.Random(f"{arguments.seed} {method}"),
    )

    began, whole = time.monotonic(), Life(words, arguments.out / f"{method}-whole")
    whole.wait_for(2)
    starting = time.monotonic() - began
    whole.wait_for(arguments.rounds)
    between = 2 * (time.monotonic() - began - starting) / arguments.rounds
    whole.wait_for()
    whole.end(how)

    kills, torn, runs = 0, 0, []
    while kills < arguments.kills:
        runs.append(run := arguments.out / f"{method}-{len(runs)}")
        for target in sorted(
            draws.randint(1, arguments.rounds) for _ in range(arguments.kills - kills)
        ):
            life = Life(words, run)
            if draws.random() < 0.2:
                time.sleep(draws.uniform(0.05, starting))
            else:
                life.wait_for(min(max(target, committed(run) + 1), arguments.rounds))
                time.sleep(draws.uniform(0.0, between))
            if not life.end(how):
                break
            kills += 1
            torn += any(run.rglob(".*.partial")) or any(arguments.out.glob(f".{run.name}.*"))
        last = Life(words, run)
        last.wait_for()
        last.end(how)
    same = all(outcome(run) == outcome(whole.run) for run in runs)
    print(f"| {method} | {kills} | {torn} | {len(runs)} | {'yes' if same else 'NO'} |", flush=True)
    return same and not any(arguments.out.rglob(".*.partial"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--methods", default="ddome,takfl,lss,pfedmoe")
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=120)
    parser.add_argument("--signal", choices=["KILL", "INT"], default="KILL")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    print("| method | kills | of them while writing | runs | as if uninterrupted |", flush=True)
    print("|---|---|---|---|---|", flush=True)
    results = [trial(method, arguments) for method in arguments.methods.split(",")]
    sys.exit(0 if all(results) else 1)
