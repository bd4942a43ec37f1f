"""DDOME with fixed anchors, and its ablations: percent accuracy on unseen clients.

python benchmarks/ddome_accuracy.py STAGE... --fashion fashion_mnist.npz --out runs
"""

import collections
from pathlib import Path
from typing import Any

import numpy as np
from study import SEEDS, Study, each, halved, header, mean, row, run_stages

import pipelines
from pipelines.data.dataset import Dataset

CLIENTS, DOMAINS, LABELS = 130, 5, 4  # 100 train, 10 validate and 20 stay unseen
GENERATED = {"clients": 100, "unseen_clients": 20}
FEDAVG, DDOME = {"method": "fedavg"}, {"method": "ddome", "anchors": "dataset"}
PAIR = {"method": "ddome", "anchors": "cluster", "top_k": 2}
ABLATIONS = {
    "none": {},
    "`--mix`": {"mix": True},
    "`--anchor_share 0.3`": {"anchor_share": 0.3},
    "`--anchor_share 0`": {"anchor_share": 0},
    "`--expert_start random`": {"expert_start": "random"},
    "`--gate_learning_rate 0`": {"gate_learning_rate": 0},
    "`--gate_width 4`": {"gate_width": 4},
    "`--order experts_first`": {"order": "experts_first"},
    "`--order gate_first`": {"order": "gate_first"},
    "`--experts 2`, so M = K": {"experts": 2},
}


def by_column(study: Study, fashion: Path, seed: int) -> Path:
    """Each client has four labels and one of five views. Only its name is given."""
    path = study.out / f"sites-{seed}.npz"
    if not path.exists():
        random, arrays = np.random.default_rng(seed), np.load(halved(study, fashion))
        x, y = arrays["x"], arrays["y"]
        holds = np.array([random.permutation(10) < LABELS for _ in range(CLIENTS)])
        site = np.zeros(len(y), int)
        for label in range(10):
            site[y == label] = random.choice(np.flatnonzero(holds[:, label]), (y == label).sum())
        view = random.permutation(CLIENTS)[site] % DOMAINS
        for turns in (1, 2, 3):
            x[view == turns] = np.rot90(x[view == turns], turns, (1, 2))
        x[view == 4] = 255 - x[view == 4]
        np.savez(path, x=x, y=y, site=site)
    return study.data(
        path, client_column="site", unseen_clients=20, validation_clients=10, seed=seed
    )


def by_labels(study: Study, fashion: Path, seed: int) -> Path:
    return study.data(halved(study, fashion), scheme=f"labels:{LABELS}", seed=seed, **GENERATED)


def runs(given: Any, split: Any, options: dict[str, Any], seeds: Any = SEEDS) -> list[Any]:
    study = given.study
    options = {"checkpoint_every": 200, **options}
    return [study.run(split(study, given.fashion, n), seed=n, **options) for n in seeds]


def accuracy(found: list[Any]) -> str:
    return each(one["accuracy"] for one in found)


def ablations(given: Any) -> None:
    header("change", "start", "accuracy (each seed)")
    for name, options in ABLATIONS.items():
        found = runs(given, by_column, PAIR | options)
        row(name, mean(one["initial_accuracy"] for one in found), accuracy(found))


def why(given: Any) -> None:
    """Splits unseen rows by whether an anchor of a chosen expert holds their label."""
    right = collections.defaultdict(list)
    for seed, found in zip(SEEDS, runs(given, by_labels, DDOME), strict=True):
        dataset = Dataset(by_labels(given.study, given.fashion, seed))
        taught = (
            np.array([dataset.clients[n]["label_counts"] for n in dataset.numbers("anchor")]) > 0
        )
        routed, plain = (_served(one) for one in (found, *runs(given, by_labels, FEDAVG, [seed])))
        for x, y in _unseen(dataset):
            covered = taught[routed["route"](inputs=x)["experts"][0]].any(axis=0)[y]
            for name, model in (("DDOME", routed), ("FedAvg", plain)):
                hits = model["zero_shot"](inputs=x)["class_id"].numpy() == y
                right[name, True] += [*hits[covered]]
                right[name, False] += [*hits[~covered]]
    header("label held by a chosen expert's anchor", "rows", "FedAvg", "DDOME")
    for held in (True, False):
        rows = right["DDOME", held]
        row("yes" if held else "no", f"{len(rows):,}", mean(right["FedAvg", held]), mean(rows))


def _served(found: dict[str, Any]) -> Any:
    import tensorflow as tf

    model = found["path"].with_suffix(".model")
    if not model.exists():
        pipelines.export(found["path"], model)
    return tf.saved_model.load(str(model / "1")).signatures


def _unseen(dataset: Dataset) -> list[tuple[np.ndarray, np.ndarray]]:
    clients = map(dataset.read, dataset.numbers("unseen"))
    return [(rows.inputs["inputs"], rows.labels) for rows in clients]


if __name__ == "__main__":
    run_stages(__doc__, [ablations, why], "fashion")
