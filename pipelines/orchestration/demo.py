"""`demo`: scikit-learn's digits in five domains, through every stage."""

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
from pipelines.reports.charts.routing import RoutedClient, draw_routing
from pipelines.reports.text import terminal
from pipelines.training.stage import train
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
# The anchors are named, since DDOME's trial can't tell a small gain on so few rows from none.
_OWN_OPTIONS: dict[str, dict[str, Any]] = {"fedavg": {}, "ddome": {"anchors": "dataset"}}
_METHODS = {"fedavg": "FedAvg", "ddome": "DDOME"}
_RUNS = [
    (method, adapt, method + "-adapt" * adapt) for method in _METHODS for adapt in (False, True)
]
_OUTPUTS = [
    "digits.npz",
    "data",
    *(run[2] for run in _RUNS),
    "model",
    "routing.png",
    "new_client.npz",
    "predictions.csv",
]


def demo(out: str | PathLike[str] = "fedweave-demo", *, sites: bool = False) -> None:
    """Writes every stage's output under `out`, in place of an earlier demo's. With `sites` it runs
    a real federation on this machine."""
    folder = Path(out)
    if sites:
        from pipelines.orchestration.sites_demo import demo_with_sites  # it needs FLARE

        _clear(folder, ["sites"])
        demo_with_sites(folder / "sites")
        return
    _clear(folder, _OUTPUTS)
    digits = load_digits()  # the UCI digits, by E. Alpaydin and C. Kaynak
    np.savez(
        folder / "digits.npz",
        x=np.round(digits.images * 255 / 16).astype(np.uint8),
        y=digits.target,
    )
    terminal.say(
        "Partitioning 1,797 digits: each client holds four of the ten, seen in one of five ways."
    )
    dataset = Dataset(partition(folder / "digits.npz", folder / "data", **_SPLIT))
    summaries = {
        name: train(
            dataset.path,
            folder / name,
            method=method,
            adapt=adapt,
            **_TRAINING | _OWN_OPTIONS[method],
        )
        for method, adapt, name in _RUNS
    }

    def cell(name: str, key: str = "accuracy") -> str:
        return terminal.percent(summaries[name][key])

    rows = [["common expert", cell("fedavg", "initial_accuracy"), ""]]
    rows += [[title, cell(method), cell(f"{method}-adapt")] for method, title in _METHODS.items()]
    terminal.say(
        "",
        f"Accuracy on {_SPLIT['unseen_clients']} clients that never trained and showed no labels:",
    )
    terminal.table(["", "plain", "with --adapt"], rows)
    _draw(dataset, summaries["ddome-adapt"], folder / "routing.png")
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
        one_of_each = examples.inputs["inputs"][np.unique(examples.labels, return_index=True)[1]]
        clients.append(
            RoutedClient(
                f"{name}, {_DOMAINS[domain]}", summary["rows_by_expert"][name], one_of_each
            )
        )
    draw_routing(clients, [f"expert {at}\n{domain}" for at, domain in enumerate(_DOMAINS)], path)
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
