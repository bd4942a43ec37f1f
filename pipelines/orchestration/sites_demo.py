"""`demo --sites`: four hospitals, each a process of its own, from kits to a served model."""

import contextlib
import csv
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from sklearn.datasets import load_breast_cancer

from keras_models.base.errors import InputError
from pipelines.data.spreadsheets import write_csv
from pipelines.deployment.bless import bless
from pipelines.deployment.export import export
from pipelines.deployment.release import push
from pipelines.federated import train
from pipelines.reports.document import terminal
from pipelines.reports.text.run import show_summary
from pipelines.sites.agent import MESSAGES
from pipelines.sites.provision import provision

HOSPITALS = ("north", "south", "east", "west")
_FEDWEAVE = (sys.executable, "-c", "from pipelines.cli.main import run; run()")


def demo_with_sites(folder: Path) -> None:
    """Provisions and starts the sites under `folder`, then trains, blesses and pushes a model."""
    kits = provision(folder / "kits", sites=HOSPITALS, port=free_port())
    coordinator = kits / "coordinator"
    data = load_breast_cancer()  # from Wisconsin, by W. Wolberg, W. N. Street and O. Mangasarian
    rows = [[*x, data.target_names[y]] for x, y in zip(data.data, data.target, strict=True)]
    terminal.say(f"Splitting {len(rows)} biopsies among {len(HOSPITALS)} sites, and starting them.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(folder / "coordinator.log", "coordinator", coordinator))
        for first, name in enumerate(HOSPITALS):
            (home := folder / name).mkdir()
            header = [*data.feature_names, "diagnosis"]
            write_csv(home / "biopsies.csv", header, rows[first :: len(HOSPITALS)])
            words = kits / "sites" / name, home / "biopsies.csv", "--state", home / "state"
            stack.enter_context(running(home / "site.log", "site", *words, "--label", "diagnosis"))
        show_summary(train(coordinator, folder / "run", method="fedavg", rounds=20))
        version = export(folder / "run", folder / "model")
        is_blessed = bless(version, coordinator)["blessed"]
    _show_messages(folder / HOSPITALS[0] / "state" / MESSAGES)
    if not is_blessed:
        raise InputError(f"The sites have not blessed {version}.")
    push(version, folder / "serving")
    terminal.say(f"The sites have blessed the model. Try: fedweave serve {folder / 'serving'}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextlib.contextmanager
def running(log: Path, *words: object) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a fedweave command during a `with` block. If it fails, it says so at once, since
    `train` would wait for it."""

    def watch() -> None:
        if 0 < process.wait() < 128:
            terminal.say(f"`fedweave {words[0]}` has failed. Press Ctrl-C, and see {log}.")

    with log.open("ab") as file:
        process = subprocess.Popen([*_FEDWEAVE, *map(str, words)], stdout=file, stderr=file)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _show_messages(log: Path) -> None:
    sizes: dict[tuple[str, str], list[int]] = {}
    with log.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            sizes.setdefault((row["kind"], row["subject"]), []).append(int(row["bytes"]))
    terminal.say("", f"Everything that {HOSPITALS[0]} sent, according to {log}:")
    rows = [[*about, len(counts), f"{sum(counts):,}"] for about, counts in sizes.items()]
    terminal.table(["kind", "subject", "messages", "bytes"], rows, left=2)
