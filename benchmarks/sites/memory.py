"""Follows the resident memory of `train` through a long run at real sites, for docs/deploy.md.

    python benchmarks/sites/memory.py OUT --sites 3 --absent 1 --rounds 500

The default model has 9 MB of weights. The absent sites are stopped once the run has begun. It needs
Linux with unshare and ip, and runs in a network of its own.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import pipelines

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support import files
from support.network import Federation, has_committed, isolate, summary_of


def follow(given: argparse.Namespace) -> dict[str, np.ndarray]:
    """Returns the round and the megabytes of `train`, the coordinator and a site, over time."""
    given.out.mkdir(parents=True)
    rows = {f"site{n}": [row[1:] for row in files.clinic_rows(80, n)] for n in range(given.sites)}
    paths = {site: files.write_csv(given.out / f"{site}.csv", rows[site]) for site in rows}
    flags = f"--method fedavg --model {given.model} --rounds {given.rounds} --learning_rate 0.001"
    flags += f" --clients_per_round {given.sites} --min_sites {given.sites - given.absent}"
    flags += " --round_timeout 5" * bool(given.absent)
    samples: dict[str, list[tuple[int, int]]] = {"train": [], "coordinator": [], "site0": []}
    with Federation(given.out, paths, "--label outcome --audit_megabytes 200") as federation:
        train = federation.train("run", flags)
        federation.wait(lambda: has_committed(given.out / "run", 0))
        for site in [*rows][given.sites - given.absent :]:
            federation.processes.pop(site).kill()
        while not train.has_ended():
            number = (pipelines.status(federation.kit)["command"] or {}).get("round", 0)
            for name, series in samples.items() if 0 < number < given.rounds else ():
                memory = psutil.Process(federation.processes[name].pid).memory_info()
                series.append((number, memory.rss >> 20))
            time.sleep(1)
        train.finish()
    return {name: np.array(series).T for name, series in samples.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="mlp-1500-1500")
    for flag, default in {"--sites": 3, "--absent": 0, "--rounds": 500}.items():
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    isolate()
    for name, (rounds, megabytes) in follow(given).items():
        fifths = [megabytes[rounds * 5 // given.rounds == fifth] for fifth in range(5)]
        print(name, "MB by fifth of the run, median (peak):", end=" ")
        print(", ".join(f"{np.median(part):.0f} ({part.max()})" for part in fifths))
    print(f"{summary_of(given.out / 'run')['seconds_per_round']:.2f} s a round")
