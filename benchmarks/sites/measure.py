"""Measures real federations: the figures of docs/sites.md.

    python benchmarks/sites/measure.py STAGE... --heart heart_disease.csv --out DIR

The table has the columns `hospital` and `disease`. It needs Linux, with unshare, nsenter and ip,
and runs in a network of its own. The status is 1 if a check fails.
"""

import argparse
import collections
import contextlib
import csv
import dataclasses
import itertools
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from pipelines.cli.main import main
from pipelines.data.storage import write_csv
from pipelines.runs.run import Run
from pipelines.sites.flare import FlareLink
from tff_algos.runtime.backends.sites.hiding import Kind
from tff_algos.runtime.backends.sites.uploads import Uploads

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from flare_system import flare_rounds

from support.network import Federation, Process, fedweave, has_committed, isolate, summary_of
from support.plain_updates import plain_updates

MARKER = "zqxmarker"
LABEL = "--label disease"


def hospitals(given: argparse.Namespace) -> tuple[list[str], dict[str, list[list[str]]]]:
    with given.heart.open() as file:
        header, *rows = csv.reader(file)
    at, each = header.index("hospital"), collections.defaultdict(list)
    for row in rows:
        each[row.pop(at)].append(row)
    return [name for name in header if name != "hospital"], each


def write_files(folder: Path, header: list[str], each: dict[str, Any]) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    for site, rows in each.items():
        write_csv(folder / f"{site}.csv", header, rows)
    return {site: folder / f"{site}.csv" for site in each}


def heart_federation(given: argparse.Namespace, out: Path) -> Federation:
    return Federation(out, write_files(given.out / "files", *hospitals(given)), LABEL)


def methods(given: argparse.Namespace, out: Path) -> bool:
    """Trains at the hospitals, and compares the bytes that a run counts with the real ones."""
    header, each = hospitals(given)
    cells = np.random.default_rng(0).permuted(np.concatenate([*each.values()]), axis=0)
    public = write_files(given.out / "files", header, {"public": cells[:200].tolist()})["public"]
    runs = {
        "fedavg": "--rounds 100",
        "ddome": "--rounds 30 --experts 2 --anchors dataset",
        "takfl": f"--rounds 3 --public_data {public}",
        "lss": "--rounds 10",
        "pfedmoe": "--rounds 30",
    }

    runs = {name: flags for name, flags in runs.items() if not given.only or name in given.only}

    print("| method | counted bytes | on the wire |\n|---|---|---|")
    passed = True
    with heart_federation(given, out) as federation:
        for method, flags in runs.items():
            before = federation.bytes_on_the_wire()
            real = federation.trained(method, f"--method {method} {flags}")
            wire = federation.bytes_on_the_wire() - before
            counted = real["bytes_down"] + real["bytes_up"]
            print(f"| {method} | {counted:,} | {wire / counted - 1:+.1%} |", flush=True)
            passed &= not real["sites"]["missing"]
    return passed


def experts(given: argparse.Namespace, out: Path) -> bool:
    """Counts the bytes of DDOME's rounds, with K = 1 and more and more experts."""
    print("| experts | bytes a round | bytes of a round that validates |\n|---|---|---|")
    with heart_federation(given, out) as federation:
        for count in (2, 8):
            flags = f"--method ddome --experts {count} --top_k 1 --anchor_share 0 --rounds 12"
            federation.trained(f"run{count}", f"{flags} --anchors dataset --common_rounds 2")
            history = Run(out / f"run{count}").last_checkpoint().history
            sizes = [row["bytes_down"] + row["bytes_up"] for row in history]
            print(f"| {count} | {statistics.median(sizes[2:10]):,.0f} | {sizes[10]:,} |")
    return True


def marker(given: argparse.Namespace, out: Path) -> bool:
    """One site has the marker in a few cells of each column. Another has it in every age, and so
    meets an error that quotes it."""
    header, each = hospitals(given)
    few, every, *_ = each
    for column in range(len(header)):
        each[few][column][column] = f"{MARKER}{column}"
    for at, row in enumerate(each[every]):
        row[header.index("age")] = f"{MARKER}{at}"
    ask, messages = FlareLink.ask, out / "messages.bin"

    def recorded(*arguments: Any) -> bytes | None:
        answer = ask(*arguments)
        with messages.open("ab") as file:
            file.write(answer or b"")
        return answer

    def train() -> int:
        FlareLink.ask = recorded
        return main(
            f"train {federation.kit} --out {out / 'run'} --method fedavg --rounds 5".split()
        )

    reading = f"{LABEL} --categorical cp,thal --max_rejects 20"
    with Federation(out, write_files(given.out / "marked", header, each), reading) as federation:
        federation.processes["train"] = Process(out / "train.log", train)
        federation.wait(lambda: False)
    files = [messages, out / "train.log", out / "coordinator.log", *federation.kit.rglob("*")]
    files = [path for path in (*files, *(out / "run").rglob("*")) if path.is_file()]
    found = [path for path in files if MARKER.encode() in path.read_bytes()]
    quoted = MARKER in (out / f"{every}.log").read_text()
    print(f"The site's own error quotes the marker: {quoted}. The messages and the coordinator's")
    print(f"{len(files) - 1} files have it {len(found)} times.")
    return quoted and not found


def kills(given: argparse.Namespace, out: Path) -> bool:
    """Kills sites, the coordinator and `train` at random, and cuts a link for a minute. Run
    again, it goes on where it was stopped."""
    draws, rounds = random.Random(0), 6 * given.kills
    flags = f"--method scaffold --model linear --rounds {rounds} --checkpoint_every 2"

    def wait_for(run: str, number: int) -> None:
        federation.wait(lambda: has_committed(out / run, number))

    def cut(site: str) -> None:
        federation.set_link(site, "down")
        time.sleep(60)
        federation.set_link(site, "up")

    with heart_federation(given, out) as federation:
        if not (record := out / "kills.txt").exists():
            federation.trained("whole", flags)
            record.touch()
        whole, killed = summary_of(out / "whole"), record.read_text().split()
        site = [*federation.processes][1]
        federation.train("killed", flags)
        for number in sorted(draws.sample(range(1, rounds - 20), given.kills))[len(killed) :]:
            wait_for("killed", number)
            time.sleep(draws.uniform(0, 2 * whole["seconds_per_round"]))
            killed.append(name := draws.choice([*federation.processes]))
            if federation.processes[name].has_ended():
                sys.exit(f"{name} has ended by itself: see {out}")
            federation.processes[name].kill()
            record.write_text(" ".join(killed))
            federation.train("killed", flags) if name == "train" else federation.start(name)
        wait_for("killed", rounds - 10)
        cut(site)
        federation.wait(lambda: False)
        same = summary_of(out / "killed")["weights_sha256"] == whole["weights_sha256"]
        print(f"Killed {collections.Counter(killed)}, and cut a link.", end=" ")
        print(f"Weights as uninterrupted: {same}.", flush=True)

        federation.train("three", "--method fedavg --rounds 40 --min_sites 3 --round_timeout 20")
        wait_for("three", 10)
        cut(site)
        federation.wait(lambda: False)
        three = summary_of(out / "three")
        print(f"With --min_sites 3 a cut dropped {three['dropped_clients']} updates.", end=" ")
        print(f"Missing at the end: {three['sites']['missing']}.")
    return same


def image_files(
    folder: Path, shape: tuple[int, ...], rows: int, sites: str = "ab"
) -> dict[str, Path]:
    """Writes random images for each site, and for all together. Only their size matters."""
    draws, total = np.random.default_rng(0), len(sites) * rows
    x, y = draws.integers(0, 256, (total, *shape), np.uint8), np.arange(total) % 10
    folder.mkdir(parents=True)
    parts = {site: slice(n * rows, (n + 1) * rows) for n, site in enumerate(sites)}
    for name, part in {**parts, "both": slice(None)}.items():
        np.savez(folder / f"{name}.npz", x=x[part], y=y[part])
    return {site: folder / f"{site}.npz" for site in sites}


def speed(given: argparse.Namespace, out: Path) -> bool:
    """Times the mlp on two sites that train on 512 images each. Runs take turns."""
    files = image_files(out / "files", (28, 28, 1), 711)
    flags = "--method fedavg --rounds 45 --validate_every 45"
    split = "--scheme iid --clients 2 --server_share 0 --unseen_clients 0 --validation_clients 0"
    log, data = out / "simulation.log", out / "data"
    fedweave(log, "partition", out / "files" / "both.npz", "--out", data, *split.split()).finish()

    def measure(name: str, run: Path, processes: Collection[Process], train: Process) -> None:
        used = []
        for number in (10, 40):
            while not has_committed(run, number) and not train.has_ended():
                time.sleep(0.02)
            used.append(sum(process.cpu_seconds() for process in {train, *processes}))
        train.finish()
        seconds, cpu = summary_of(run)["seconds_per_round"], (used[1] - used[0]) / 30
        print(f"| {name} | {seconds:.3f} s | {cpu:.3f} s of CPU in all processes |", flush=True)

    with Federation(out / "sites", files, loopback=True) as federation:
        for turn in map(str, range(2)):
            words = "train", data, "--out", out / turn, *flags.split()
            measure("simulation", out / turn, (), fedweave(log, *words))
            train = federation.train(turn, flags)
            measure("sites", out / "sites" / turn, federation.processes.values(), train)
    return True


def masking(given: argparse.Namespace, out: Path) -> bool:
    """Times the mlp at four sites, as it is and with updates sent bare. The two take turns."""
    tables = write_files(given.out / "files", *hospitals(given))
    workloads = {
        "images": (image_files(out / "files", (28, 28, 1), 711, "abcd"), ""),
        "hospitals": (tables, LABEL),
    }
    flags, passed = "--method fedavg --model mlp --rounds 60 --validate_every 60", True
    for name, (files, reading) in workloads.items():
        seconds = collections.defaultdict(list)
        for turn, is_masked in itertools.product(range(given.turns), (False, True)):
            with (
                contextlib.nullcontext() if is_masked else bare_updates(),
                Federation(out / name, files, reading, loopback=True) as federation,
            ):
                summary = federation.trained(f"run{turn}{is_masked}", flags)
            seconds[is_masked].append(summary["seconds_per_round"])
        bare, masked = (statistics.median(seconds[is_masked]) for is_masked in (False, True))
        print(f"| {name} | {bare:.3f} s | {masked:.3f} s | {masked / bare:.2f} |", flush=True)
        passed &= masked <= 2 * bare
    return passed


@contextlib.contextmanager
def bare_updates() -> Iterator[None]:
    """Makes the processes that are forked now send each update as it is, in one request."""
    sort = Uploads.of

    def all_seen(work: Any) -> Uploads:
        uploads = sort(work)
        is_round = uploads.kind == Kind.UPDATE
        return dataclasses.replace(uploads, masked=[], seen=uploads.masked) if is_round else uploads

    with mock.patch.object(Uploads, "of", all_seen), plain_updates():
        yield


def flare(given: argparse.Namespace, out: Path) -> bool:
    """Submits the work of `speed` to an ordinary FLARE system, as a fedweave job and as FLARE's
    own FedAvg."""
    for name, seconds in flare_rounds(out, image_files(out / "files", (28, 28, 1), 711)):
        print(f"| {name} | {seconds:.3f} s |", flush=True)
    return True


def resnet(given: argparse.Namespace, out: Path) -> bool:
    files = image_files(out / "files", (32, 32, 3), 100)
    with Federation(out / "sites", files) as federation:
        found = federation.trained("run", "--method fedavg --model resnet18 --rounds 3")
        wire, counted = federation.bytes_on_the_wire(), found["bytes_down"] + found["bytes_up"]
    print(f"ResNet-18: {found['seconds_per_round']:.1f} s a round, {counted:,} bytes in all,")
    print(f"and {wire / counted - 1:+.1%} on the wire.")
    return not found["dropped_clients"]


STAGES = {
    stage.__name__: stage
    for stage in (methods, experts, marker, kills, speed, masking, flare, resnet)
}


def run(stage: str, given: argparse.Namespace) -> None:
    sys.exit(not STAGES[stage](given, given.out / stage))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--heart", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="gets a new folder for each stage")
    parser.add_argument("--only", nargs="+", help="the rows of `methods` to make")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--turns", type=int, default=3, help="of each side in `masking`")
    arguments = parser.parse_args()
    arguments.out = arguments.out.resolve()
    isolate()
    failed = False
    for name in arguments.stages:  # each in a process, since FLARE's threads don't survive a fork
        stage = multiprocessing.get_context("fork").Process(target=run, args=(name, arguments))
        stage.start()
        stage.join()
        failed |= bool(stage.exitcode)
    sys.exit(failed)
