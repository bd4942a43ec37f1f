"""Measurements on exported models that no comparison gives.

python benchmarks/analyses.py small_clients --study runs/uci_har/study
python benchmarks/analyses.py anchor_labels --study runs/ddome_anchors/study
python benchmarks/analyses.py new_domain --data data --out runs/new_domain
"""

import collections
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import header, mean_percent, partitioned, row, run_stage
from make_inputs import CLIENTS_PER_DOMAIN, make

import pipelines
from pipelines.data.dataset import Dataset
from pipelines.runs.run import Run
from tfx_artifacts.export.saved_model import Export

Inputs = dict[str, np.ndarray]
PIECE_ROWS, MAX_ROWS_IN_PIECES = (5, 20), 400


def exported(run: Path) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        return Export(pipelines.export(run, Path(scratch, "model"))).load()


def repeats(study: Path, *variants: str) -> Iterator[tuple[Dataset, list[Any]]]:
    """Yields each repeat's dataset, with the exported model of each of these variants."""
    comparison = json.loads((study / "comparison.json").read_text())
    for number in range(len(comparison["repeats"])):
        runs = [study / comparison["variants"][v]["repeats"][number]["runs"][0] for v in variants]
        yield Run(runs[0]).dataset(), [*map(exported, runs)]


def predict(model: Any, signature: str, inputs: Inputs, rows: Any = slice(None)) -> np.ndarray:
    chosen = {name: cells[rows] for name, cells in inputs.items()}
    return model.signatures[signature](**chosen)["class_id"].numpy()


def small_clients(study: Path) -> None:
    """Prints what --adapt gains on clients of a few rows, and with a stated label mix.

    It takes a comparison made by studies/zero_shot.toml. Each unseen client is cut into pieces,
    which count as clients. Cells are points over FedAvg.
    """

    def gains(dataset: Dataset, number: int, plain: Any, adapted: Any) -> list[float]:
        inputs, labels, *_ = dataset.read(number)
        order = np.random.default_rng(number).permutation(len(labels))
        inputs, labels = {name: cells[order] for name, cells in inputs.items()}, labels[order]
        answers = [predict(adapted, "serving_default", inputs)]
        for size in PIECE_ROWS:
            starts = range(0, min(len(labels), MAX_ROWS_IN_PIECES), size)
            pieces = (predict(adapted, "zero_shot", inputs, slice(n, n + size)) for n in starts)
            answers.append(np.hstack([*pieces]))
        mix = np.bincount(labels, minlength=len(dataset.classes)).astype(np.float32)[None]
        answers.append(predict(adapted, "with_label_mix", {**inputs, "label_mix": mix}))
        before = predict(plain, "serving_default", inputs) == labels
        return [np.mean(ids == labels[: len(ids)]) - np.mean(before[: len(ids)]) for ids in answers]

    by_repeat = [
        np.mean([gains(dataset, number, *models) for number in dataset.numbers("unseen")], axis=0)
        for dataset, models in repeats(study, "fedavg", "adapted")
    ]
    header("partitions", "1 row", *(f"{size} rows" for size in PIECE_ROWS), "stated mix")
    row(len(by_repeat), *map(mean_percent, zip(*by_repeat, strict=True)))


def anchor_labels(study: Path) -> None:
    """Splits the unseen rows by whether the anchor of a chosen expert holds their label.

    It takes a comparison made by studies/ddome_anchors.toml.
    """
    hits = collections.defaultdict(list)
    for dataset, (fedavg, ddome) in repeats(study, "fedavg", "ddome"):
        counts = np.array([dataset.clients[n]["label_counts"] for n in dataset.numbers("anchor")])
        for inputs, labels, *_ in map(dataset.read, dataset.numbers("unseen")):
            experts = ddome.signatures["route"](**inputs)["experts"].numpy()[0]
            is_held = counts[experts].any(axis=0)[labels]
            for name, model in (("FedAvg", fedavg), ("DDOME", ddome)):
                is_right = predict(model, "zero_shot", inputs) == labels
                hits[name, "yes"] += [*is_right[is_held]]
                hits[name, "no"] += [*is_right[~is_held]]
    header("label held by a chosen expert's anchor", "rows", "FedAvg", "DDOME")
    for held in ("yes", "no"):
        accuracies = (mean_percent(hits[name, held]) for name in ("FedAvg", "DDOME"))
        row(held, f"{len(hits['DDOME', held]):,}", *accuracies)


def new_domain(data: Path, out: Path) -> None:
    """Adds a sixth domain to a trained DDOME, and counts the clients that it finds unfamiliar."""

    def dataset(name: str, domains: int) -> Path:
        sites = range(domains * CLIENTS_PER_DOMAIN)
        unseen = [str(site) for site in sites if site % CLIENTS_PER_DOMAIN < 4]
        options = {"client_column": "site", "unseen_ids": unseen, "validation_clients": 10}
        return partitioned(make(data / f"fashion_{name}_domains.npz"), out / name, **options)

    five, six = dataset("five", 5), dataset("six", 6)
    fresh, later = {"rounds": 100, "trial_rounds": 0, "validate_every": 50}, {"init": out / "first"}
    runs = {
        "first": (five, fresh),
        "all_six_from_the_start": (six, fresh),
        "sixth_added": (six, later | {"new_experts": 1, "rounds": 100}),
        "another_common_expert": (five, later | {"common_expert": "cnn", "rounds": 0}),
    }
    header("run", "the first five domains", "the sixth")
    for name, (path, options) in runs.items():
        summary = pipelines.train(path, out / name, method="ddome", resume=True, **options)
        accuracies: tuple[list[float], ...] = [], []
        for client, accuracy in summary["accuracy_by_client"].items():
            accuracies[_is_of_sixth(client)].append(accuracy)
        row(name, *(mean_percent(group) if group else "" for group in accuracies))
    _count_unfamiliar(exported(out / "first"), Dataset(six))


def _count_unfamiliar(model: Any, dataset: Dataset) -> None:
    images: tuple[list[np.ndarray], ...] = [], []
    for number, client in enumerate(dataset.clients):
        if (is_new := _is_of_sixth(client["id"])) or client["role"] == "unseen":
            images[is_new].append(dataset.read(number).inputs["inputs"])
    header("rows", "unseen clients of the five called unfamiliar", "clients of the sixth")
    for rows in (20, 100, 1000):
        cells = []
        for group in images:
            answers = (model.signatures["is_familiar"](inputs=x[:rows]) for x in group)
            unfamiliar = sum(not answer["familiar"][0] for answer in answers)
            cells.append(f"{unfamiliar} of {len(group)}")
        row(rows, *cells)


def _is_of_sixth(client: str) -> bool:
    return int(client) >= 5 * CLIENTS_PER_DOMAIN


if __name__ == "__main__":
    run_stage(__doc__, small_clients, anchor_labels, new_domain)
