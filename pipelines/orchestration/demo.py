"""The `demo` command, which takes a small dataset of scikit-learn through every stage.

With `--sites`, four hospitals, each a process of its own, go from kits to a served model.
"""

import contextlib
import csv
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer, load_digits

import pipelines
from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.data.storage import write_csv
from pipelines.reports.documents import say, table
from pipelines.reports.text.operations import show_audit
from pipelines.reports.text.run import show_summary
from tfx_artifacts.store import folders

_DOMAINS = ("upright", "turned left", "upside down", "turned right", "inverted")
_DIGITS_OF_A_CLIENT = 4
_SPLIT = {
    "scheme": f"labels:{_DIGITS_OF_A_CLIENT}",
    "domains": 5,
    "clients": 20,
    "unseen_clients": 10,
    "validation_clients": 0,
}
# Clients here are tiny, so they take more steps than by default.
_TRAINING = {"rounds": 100, "batch_size": 16, "local_epochs": 2}
# The anchors are named, since these rows are too few for DDOME to test whether routing helps.
_METHODS = {"FedAvg": {"method": "fedavg"}, "DDOME": {"method": "ddome", "anchors": "dataset"}}
# Each client has only four of the digits, so its training is corrected for that too.
_ADAPTING: dict[str, Any] = {"adapt": True, "logit_adjustment": True}
_OUTPUTS = ["digits.npz", "data", "model", "routing.png", "new_client.npz", "predictions.csv"]
_OUTPUTS += ["fedavg", "fedavg-adapt", "ddome", "ddome-adapt"]
_HOSPITALS = ("north", "south", "east", "west")
_FEDWEAVE = (sys.executable, "-c", "from pipelines.cli.main import run; run()")


def demo(out: str | PathLike[str] = "fedweave-demo", *, sites: bool = False) -> None:
    """Runs every stage on a small dataset, and prints the results.

    Args:
        out: The folder to write. An earlier demo's output in it is replaced.
        sites: Whether to run a federation of four real sites on this machine instead.
    """
    folder = Path(out)
    if sites:
        _demo_with_sites(folder / "sites")
        return
    _clear(folder, _OUTPUTS)
    digits = load_digits()  # the UCI digits, by E. Alpaydin and C. Kaynak
    images = np.round(digits.images * 255 / 16).astype(np.uint8)
    np.savez(folder / "digits.npz", x=images, y=digits.target)
    say("Partitioning 1,797 digits: each client holds four of the ten, seen in one of five ways.")
    dataset = Dataset(pipelines.partition(folder / "digits.npz", folder / "data", **_SPLIT))
    rows: list[list[str]] = []
    for title, method in _METHODS.items():
        name, options = method["method"], _TRAINING | method
        plain = pipelines.train(dataset.path, folder / name, **options)
        adapted = pipelines.train(dataset.path, folder / f"{name}-adapt", **_ADAPTING, **options)
        if not rows:
            rows.append(["server's rows only", f"{plain['initial_accuracy']:.1%}", ""])
        rows.append([title, *(f"{run['accuracy']:.1%}" for run in (plain, adapted))])
    count = _SPLIT["unseen_clients"]
    say("", f"Accuracy on {count} clients that never trained and showed no labels:")
    table(["", "plain", "adapted"], rows)
    _draw_routing(dataset, adapted, folder / "routing.png")
    _predict_for_new_client(dataset, folder)


def _clear(folder: Path, outputs: list[str]) -> None:
    if folders.kind_of(folder) != "demo":
        with folders.new_folder(folder) as draft:
            folders.write_manifest(draft, "demo", {})
    for output in (folder / name for name in outputs):
        if output.is_dir():
            shutil.rmtree(output)
        output.unlink(missing_ok=True)


def _draw_routing(dataset: Dataset, summary: dict[str, Any], path: Path) -> None:
    """Draws some images of each unseen client, beside the experts that its rows went to."""
    numbers = sorted(dataset.numbers("unseen"), key=lambda n: dataset.clients[n]["domain"])
    clients = [dataset.clients[number] for number in numbers]
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(clients)), layout="constrained")
    samples, grid = figure.subplots(1, 2, sharey=True, width_ratios=[1, 2.2])
    figure.suptitle("Which expert each unseen client chose, without labels")

    for row, examples in enumerate(map(dataset.read, numbers)):
        first_of_each_digit = np.unique(examples.labels, return_index=True)[1]
        for column, image in enumerate(examples.inputs["inputs"][first_of_each_digit, ..., 0]):
            extent = (column - 0.44, column + 0.44, row + 0.44, row - 0.44)
            samples.imshow(image, cmap="gray_r", vmin=0, vmax=255, extent=extent, aspect="auto")
    samples.set(xlim=(-0.5, _DIGITS_OF_A_CLIENT - 0.5), xticks=[], xlabel="some of its images")
    names = [f"{client['id']}, {_DOMAINS[client['domain']]}" for client in clients]
    samples.set_yticks(range(len(clients)), names)

    counts = np.array([summary["rows_by_expert"][client["id"]] for client in clients])
    shares = counts / counts.sum(axis=1, keepdims=True)
    grid.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        if share:
            colour = "white" if share > 0.55 else "black"
            grid.text(column, row, f"{share:.0%}", ha="center", va="center", color=colour)
    experts = [f"expert {number}\n{domain}" for number, domain in enumerate(_DOMAINS)]
    grid.set_xticks(range(len(experts)), experts, fontsize=9)
    grid.set_xlabel("share of its rows, by expert (and what that expert's anchor sees)")
    for axes in (samples, grid):
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
    say(f"Which expert each of them chose: {path}")


def _predict_for_new_client(dataset: Dataset, folder: Path) -> None:
    version = pipelines.export(folder / "ddome-adapt", folder / "model")
    number = dataset.numbers("unseen")[1]
    client, examples = dataset.clients[number], dataset.read(number)
    np.savez(folder / "new_client.npz", x=examples.inputs["inputs"])
    predictions = pipelines.predict(version, folder / "new_client.npz", folder / "predictions.csv")
    with predictions.open() as file:
        answers = list(csv.DictReader(file))
    truth = [dataset.classes[label] for label in examples.labels]
    right = sum(answer["label"] == label for answer, label in zip(answers, truth, strict=True))
    say(
        f"The SavedModel {version}, reloaded, on {client['id']} ({_DOMAINS[client['domain']]}):",
        f"  predicted  {' '.join(answer['label'] for answer in answers[:20])}",
        f"  true       {' '.join(truth[:20])}",
        f"  by expert  {' '.join(answer['expert'] for answer in answers[:20])}",
        f"  {right} of its {len(truth)} digits are right.",
    )


def _demo_with_sites(folder: Path) -> None:
    """Provisions and starts the sites under `folder`, then trains, blesses and pushes a model."""
    _clear(folder.parent, [folder.name])
    kits = pipelines.provision(folder / "kits", sites=_HOSPITALS, port=free_port())
    coordinator = kits / "coordinator"
    data = load_breast_cancer()  # from Wisconsin, by W. Wolberg, W. N. Street and O. Mangasarian
    rows = [[*x, data.target_names[y]] for x, y in zip(data.data, data.target, strict=True)]
    say(f"Splitting {len(rows)} biopsies among {len(_HOSPITALS)} sites, and starting them.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(folder / "coordinator.log", "coordinator", coordinator))
        for first, name in enumerate(_HOSPITALS):
            (home := folder / name).mkdir()
            header = [*data.feature_names, "diagnosis"]
            write_csv(home / "biopsies.csv", header, rows[first :: len(_HOSPITALS)])
            words = kits / "sites" / name, home / "biopsies.csv", "--state", home / "state"
            stack.enter_context(running(home / "site.log", "site", *words, "--label", "diagnosis"))
        show_summary(pipelines.train(coordinator, folder / "run", method="fedavg", rounds=20))
        version = pipelines.export(folder / "run", folder / "model")
        is_blessed = pipelines.bless(version, coordinator)["blessed"]
    _show_messages(folder / _HOSPITALS[0] / "state")
    if not is_blessed:
        raise InputError(f"The sites have not blessed {version}.")
    pipelines.push(version, folder / "serving")
    say(f"The sites have blessed the model. Try: fedweave serve {folder / 'serving'}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextlib.contextmanager
def running(log: Path, *words: object) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a fedweave command in another process, during a `with` block."""

    def watch() -> None:  # says at once that it failed, since `train` would wait for it
        if 0 < process.wait() < 128:
            say(f"`fedweave {words[0]}` has failed. Press Ctrl-C, and see {log}.")

    with log.open("ab") as file:
        process = subprocess.Popen([*_FEDWEAVE, *map(str, words)], stdout=file, stderr=file)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _show_messages(state: Path) -> None:
    say("", f"`fedweave audit {state}` says:")
    show_audit(pipelines.audit(state))
