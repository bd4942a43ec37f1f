"""DDOME beside its baselines and ablations: percent accuracy on unseen clients.

python benchmarks/ddome_accuracy.py STAGE... --fashion fashion_mnist.npz --out runs
"""

import collections
from pathlib import Path
from typing import Any

import numpy as np
from study import SEEDS, TUNING_SEEDS, Study, each, header, mean, megabytes, row, run_stages

import pipelines
from pipelines.data.dataset import Dataset

CLIENTS, DOMAINS, LABELS = 130, 5, 4  # 100 train, 10 validate and 20 stay unseen
GENERATED = {"clients": 100, "unseen_clients": 20}
FEDAVG, DDOME, ADAPT = {"method": "fedavg"}, {"method": "ddome"}, {"adapt": True}
PAIR = {**DDOME, "top_k": 2}
CURES = {
    "as published": {},
    "anchors that overlap": {"anchors": "cluster", "top_k": 2},
    "`--selection cover`": {"selection": "cover"},
    "`--top_k 3`": {"top_k": 3},
    "`--expert_layers 1`": {"expert_layers": 1},
    "no anchors": {"anchor_share": 0},
    "`--expert_layers 1`, no anchors": {"expert_layers": 1, "anchor_share": 0},
}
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


def halved(study: Study, fashion: Path) -> Path:
    """The training images at 14×14, which makes a hundred runs affordable."""
    path = study.out / "halved.npz"
    if not path.exists():
        arrays = np.load(fashion)
        x = arrays["x_train"].reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).round()
        np.savez(path, x=x.astype(np.uint8), y=arrays["y_train"].ravel())
    return path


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


def by_labels(study: Study, fashion: Path, seed: int, scheme: str = f"labels:{LABELS}") -> Path:
    return study.data(halved(study, fashion), scheme=scheme, seed=seed, **GENERATED)


def runs(given: Any, split: Any, options: dict[str, Any], seeds: Any = SEEDS) -> list[Any]:
    study = given.study
    options = {"checkpoint_every": 200, **options}
    return [study.run(split(study, given.fashion, n), seed=n, **options) for n in seeds]


def accuracy(found: list[Any]) -> str:
    return each(one["accuracy"] for one in found)


def domains(given: Any) -> None:
    header("method", "start", "accuracy (each seed)", "MB", "least load")
    for name, options, seeds in [
        ("FedAvg", FEDAVG, range(5)),
        ("DDOME", DDOME, range(5)),
        ("FedAvg `--adapt`", FEDAVG | ADAPT, SEEDS),
        ("DDOME `--adapt`", DDOME | ADAPT, SEEDS),
    ]:
        found = runs(given, by_column, options, seeds)
        loads = [one["expert_load"] for one in found if "expert_load" in one]
        least = ", ".join(f"{min(load) / sum(load):.0%}" for load in loads)
        row(
            name,
            mean(s["initial_accuracy"] for s in found),
            accuracy(found),
            megabytes(found),
            least,
        )


def baselines(given: Any) -> None:
    header("method", "accuracy (each seed)", "MB")
    for method in ("fedavg", "ddome", "scaffold", "ensemble", "fedmix"):
        found = runs(given, by_column, {"method": method})
        row(method, accuracy(found), megabytes(found))


def ablations(given: Any) -> None:
    header("change", "start", "accuracy (each seed)")
    for name, options in ABLATIONS.items():
        found = runs(given, by_column, PAIR | options)
        row(name, mean(one["initial_accuracy"] for one in found), accuracy(found))


def common(given: Any) -> None:
    header("common expert", "its accuracy", "FedAvg", "DDOME")
    for name, options in [
        ("untrained", {"pretrain_steps": 0}),
        ("weak", {"pretrain_steps": 20}),
        ("good", {}),
    ]:
        plain, routed = (runs(given, by_column, m | options) for m in (FEDAVG, DDOME))
        row(name, mean(one["initial_accuracy"] for one in plain), accuracy(plain), accuracy(routed))


def cures(given: Any) -> None:
    """On the validation clients of partitions that give no other figure."""
    header("with `--adapt`", "validation accuracy (each seed)")
    for name, options in [("FedAvg", FEDAVG), *((n, DDOME | own) for n, own in CURES.items())]:
        found = runs(given, by_labels, options | ADAPT, TUNING_SEEDS)
        scored = ([row["validation_accuracy"] for row in one["history"]] for one in found)
        row(name, each(np.mean([float(at) for at in own if at][-5:]) for own in scored))


def skew(given: Any) -> None:
    header("method", "plain", "`--adapt`", "MB")
    cured = {f"DDOME, {name}": DDOME | own for name, own in CURES.items() if "no anchors" in name}
    for name, options in {"FedAvg": FEDAVG, "DDOME": DDOME, **cured}.items():
        plain, adapted = (runs(given, by_labels, options | own) for own in ({}, ADAPT))
        row(name, accuracy(plain), accuracy(adapted), megabytes(plain))


def why(given: Any) -> None:
    """Published DDOME's unseen rows, by whether an anchor of a chosen expert holds their label."""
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


def small(given: Any) -> None:
    """FedAvg on unseen clients cut into pieces, each of which is a client of its own."""
    header("clients", "rows", "plain", "`--adapt`")
    for scheme in (f"labels:{LABELS}", "iid"):

        def split(study: Study, fashion: Path, seed: int, scheme: str = scheme) -> Path:
            return by_labels(study, fashion, seed, scheme)

        plain, adapted = (runs(given, split, FEDAVG | own) for own in ({}, ADAPT))
        clients = [_unseen(Dataset(split(given.study, given.fashion, seed))) for seed in SEEDS]
        models = [[*map(_served, found)] for found in (plain, adapted)]
        for size in (1, 5, 20, 300):
            shares = (map(_in_pieces, own, clients, [size] * len(SEEDS)) for own in models)
            row(scheme, size, *map(each, shares))


def _in_pieces(model: Any, clients: list[Any], size: int) -> float:
    pieces = [(x[at:][:size], y[at:][:size]) for x, y in clients for at in range(0, 300, size)]
    hits = [model["zero_shot"](inputs=x)["class_id"].numpy() == y for x, y in pieces if len(y)]
    return np.concatenate(hits).mean()


def rare(given: Any) -> None:
    """Five of the ten classes keep a twentieth of their images."""
    path = given.study.out / "rare.npz"
    if not path.exists():
        arrays = np.load(halved(given.study, given.fashion))
        x, y = arrays["x"], arrays["y"]
        kept = (y % 2 == 1) | (np.random.default_rng(0).random(len(y)) < 0.05)
        np.savez(path, x=x[kept], y=y[kept])
    header("FedAvg", "accuracy", "balanced accuracy", "recall of the rare classes")
    for name, options in (("plain", FEDAVG), ("`--adapt`", FEDAVG | ADAPT)):
        found = runs(given, lambda study, _, n: study.data(path, seed=n, **GENERATED), options)
        pooled = [np.array(one["protocols"]["unseen_clients"]["confusion"]) for one in found]
        recall = [np.diag(one) / one.sum(axis=1) for one in pooled]
        row(
            name,
            accuracy(found),
            each(r.mean() for r in recall),
            each(r[::2].mean() for r in recall),
        )


def _served(found: dict[str, Any]) -> Any:
    import tensorflow as tf

    model = found["path"].with_suffix(".model")
    if not model.exists():
        pipelines.export(found["path"], model)
    return tf.saved_model.load(str(model / "1")).signatures


def _unseen(dataset: Dataset) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each client's rows, in random order."""
    clients = []
    for number in dataset.numbers("unseen"):
        rows = dataset.read(number)
        order = np.random.default_rng(number).permutation(len(rows.labels))
        clients.append((rows.inputs["inputs"][order], rows.labels[order]))
    return clients


if __name__ == "__main__":
    run_stages(
        __doc__, [domains, baselines, ablations, common, cures, skew, why, small, rare], "fashion"
    )
