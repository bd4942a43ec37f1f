"""The `demo` command, which takes scikit-learn's digits through every stage."""

import csv
import shutil
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from pipelines.data.dataset import Dataset
from pipelines.data.job.stage import partition
from pipelines.deployment.export import export
from pipelines.deployment.predict import predict
from pipelines.federated import train
from pipelines.reports.charts.routing import RoutedClient, draw_routing
from pipelines.reports.document import terminal
from tfx_artifacts.store import folders

_DOMAINS = ("upright", "turned left", "upside down", "turned right", "inverted")
_SPLIT: dict[str, Any] = {
    "scheme": "labels:4",
    "domains": 5,
    "clients": 20,
    "unseen_clients": 10,
    "validation_clients": 0,
}
# Clients here are tiny, so they take more steps than by default.
_TRAINING: dict[str, Any] = {"rounds": 100, "batch_size": 16, "local_epochs": 2}
# The anchors are named, since these rows are too few for DDOME to test whether routing helps.
_METHODS: dict[str, dict[str, Any]] = {"FedAvg": {}, "DDOME": {"anchors": "dataset"}}
_OUTPUTS = ["digits.npz", "data", "model", "routing.png", "new_client.npz", "predictions.csv"]
_OUTPUTS += ["fedavg", "fedavg-adapt", "ddome", "ddome-adapt"]


def demo(out: str | PathLike[str] = "fedweave-demo", *, sites: bool = False) -> None:
    """Runs every stage on a small dataset, and prints the results.

    Args:
        out: The folder to write. An earlier demo's output in it is replaced.
        sites: Whether to run a federation of four real sites on this machine instead.
    """
    folder = Path(out)
    if sites:
        from pipelines.orchestration.sites_demo import demo_with_sites  # it needs FLARE

        _clear(folder, ["sites"])
        demo_with_sites(folder / "sites")
        return
    _clear(folder, _OUTPUTS)
    digits = load_digits()  # the UCI digits, by E. Alpaydin and C. Kaynak
    images = np.round(digits.images * 255 / 16).astype(np.uint8)
    np.savez(folder / "digits.npz", x=images, y=digits.target)
    terminal.say(
        "Partitioning 1,797 digits: each client holds four of the ten, seen in one of five ways."
    )
    dataset = Dataset(partition(folder / "digits.npz", folder / "data", **_SPLIT))
    rows: list[list[str]] = []
    for title, options in _METHODS.items():
        name, options = title.lower(), _TRAINING | options
        plain = train(dataset.path, folder / name, method=name, **options)
        adapted = train(dataset.path, folder / f"{name}-adapt", method=name, adapt=True, **options)
        if not rows:
            rows.append(["server's rows only", terminal.percent(plain["initial_accuracy"]), ""])
        rows.append([title, *(terminal.percent(run["accuracy"]) for run in (plain, adapted))])
    count = _SPLIT["unseen_clients"]
    terminal.say("", f"Accuracy on {count} clients that never trained and showed no labels:")
    terminal.table(["", "plain", "with --adapt"], rows)
    _draw(dataset, adapted, folder / "routing.png")
    _predict_for_new_client(dataset, folder)


def _clear(folder: Path, outputs: list[str]) -> None:
    if folders.kind_of(folder) != "demo":
        with folders.new_folder(folder) as draft:
            folders.write_manifest(draft, "demo", {})
    for output in (folder / name for name in outputs):
        if output.is_dir():
            shutil.rmtree(output)
        output.unlink(missing_ok=True)


def _draw(dataset: Dataset, summary: dict[str, Any], path: Path) -> None:
    clients = []
    for number in sorted(dataset.numbers("unseen"), key=lambda n: dataset.clients[n]["domain"]):
        name, domain = (dataset.clients[number][key] for key in ("id", "domain"))
        examples = dataset.read(number)
        samples = examples.inputs["inputs"][np.unique(examples.labels, return_index=True)[1]]
        routed = summary["rows_by_expert"][name]
        clients.append(RoutedClient(f"{name}, {_DOMAINS[domain]}", routed, samples))
    draw_routing(clients, [f"expert {n}\n{domain}" for n, domain in enumerate(_DOMAINS)], path)
    terminal.say(f"Which expert each of them chose: {path}")


def _predict_for_new_client(dataset: Dataset, folder: Path) -> None:
    version = export(folder / "ddome-adapt", folder / "model")
    number = dataset.numbers("unseen")[1]
    client, examples = dataset.clients[number], dataset.read(number)
    np.savez(folder / "new_client.npz", x=examples.inputs["inputs"])
    with predict(version, folder / "new_client.npz", folder / "predictions.csv").open() as file:
        answers = list(csv.DictReader(file))
    truth = [dataset.classes[label] for label in examples.labels]
    right = sum(answer["label"] == label for answer, label in zip(answers, truth, strict=True))
    terminal.say(
        f"The SavedModel {version}, reloaded, on {client['id']} ({_DOMAINS[client['domain']]}):",
        f"  predicted  {' '.join(answer['label'] for answer in answers[:20])}",
        f"  true       {' '.join(truth[:20])}",
        f"  by expert  {' '.join(answer['expert'] for answer in answers[:20])}",
        f"  {right} of its {len(truth)} digits are right.",
    )
