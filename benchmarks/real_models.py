"""Short runs with pretrained models, sized for two CPU cores. One seed, and no search of settings.

python benchmarks/real_models.py cifar news lora --cifar FILE --news FILE --out runs
"""

from pathlib import Path
from typing import Any

import numpy as np
import study


def cifar(given: Any) -> None:
    """DDOME with ResNet-18 as the common expert, then also as every expert's frozen encoder."""
    split = {"scheme": "labels:4", "clients": 20, "unseen_clients": 6, "validation_clients": 1}
    data = given.study.data(_images(given, 4000, 300), **split)
    resnet, rounds = "resnet18-imagenet+96px", {"rounds": 60, "validate_every": 60}
    runs = {
        "ddome, cnn experts": {"method": "ddome", "model": "cnn", "common_expert": resnet},
        "fedavg, cnn": {"method": "fedavg", "model": "cnn"},
        "ddome --encoder": {"method": "ddome", "encoder": resnet},
        "fedavg --encoder": {"method": "fedavg", "encoder": resnet},
    }
    _table(given, data, {title: {**rounds, **own} for title, own in runs.items()})


def news(given: Any) -> None:
    data, short = given.study.data(given.news, text="title,text", clients=30), {"max_tokens": 48}
    ddome = {"model": "bert-tiny", "common_expert": "bert-tiny", "rounds": 10, "anchor_rounds": 1}
    prototypes = "small=bert-tiny+frozen:0.5,medium=bert-tiny+lora:0.3,large=bert-tiny:0.2"
    takfl = {"prototypes": prototypes, "rounds": 3, "local_epochs": 1, "distill_epochs": 2}
    runs = {
        "ddome": {"method": "ddome", **short, **ddome},
        "takfl": {"method": "takfl", **short, **takfl, "learning_rate": 0.0003},
    }
    runs |= {f"{title} --adapt": {**options, "adapt": True} for title, options in runs.items()}
    frozen = {"encoder": "bert-tiny", "anchor_share": 0, "rounds": 100}
    runs["ddome, frozen, no anchors"] = {"method": "ddome", **short, **frozen}
    runs["fedavg, default model"] = {"method": "fedavg", **short}
    _table(given, data, runs)


def lora(given: Any) -> None:
    split = {"scheme": "dirichlet:1", "clients": 5, "validation_clients": 0, "unseen_clients": 0}
    data = given.study.data(_images(given, 500, 200), **split)
    lss = {"method": "lss", "rounds": 1, "pool_size": 2, "local_epochs": 1, "batch_size": 16}
    models = ("dinov2-small+84px+lora", "dinov2-small+84px")
    _table(given, data, {name: {**lss, "pretrain_steps": 5, "model": name} for name in models})


def _images(given: Any, train: int, test: int) -> Path:
    path = given.out / f"cifar-{train}-{test}.npz"
    if not path.exists():
        arrays = dict(np.load(given.cifar))
        for split, count in (("train", train), ("test", test)):
            rows = np.random.default_rng(0).permutation(len(arrays[f"y_{split}"]))[:count]
            arrays |= {f"{key}_{split}": arrays[f"{key}_{split}"][rows] for key in "xy"}
        np.savez(path, **arrays)
    return path


def _table(given: Any, data: Path, runs: dict[str, dict[str, Any]]) -> None:
    study.header("run", "protocol", "round 0", "last round", "MB down", "MB up", "MB on disk")
    for title, options in runs.items():
        run = given.study.run(data, **options)
        stored = sum(file.stat().st_size for file in run["path"].rglob("*") if file.is_file())
        sizes = (f"{size / 1e6:,.1f}" for size in (run["bytes_down"], run["bytes_up"], stored))
        scores = (study.mean([run[key]]) for key in ("initial_accuracy", "accuracy"))
        study.row(title, run["protocol"], *scores, *sizes)
        for name, accuracy in run.get("accuracy_by_prototype", {}).items():
            study.row(f"its prototype {name}", "", "", study.mean([accuracy]), "", "", "")


if __name__ == "__main__":
    study.run_stages(__doc__, [cifar, news, lora], "cifar", "news")
