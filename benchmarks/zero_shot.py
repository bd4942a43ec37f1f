"""Percent accuracy on unseen clients, real and generated, beside FedAvg on the same partitions.

    python benchmarks/zero_shot.py --data FOLDER --out runs \\
        [--datasets uci_har,fashion_domains:2] [--methods fedavg+adapt,ddome+top_k=1]

FOLDER holds the files that `CASES` names, and NAME:2 makes only two partitions of one. Methods
are written as for `fedweave compare`. Partitions and finished runs in --out are not repeated.
To choose settings, --tuning makes other partitions and scores their validation clients.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ddome_accuracy import GENERATED, by_column
from study import TUNING_SEED, Study, halved, header, row, with_interval

from pipelines.experiments.variants import read_variants

Split = Callable[[Study, Path, int], Path]  # makes the partition of a file for a seed
Summary = dict[str, Any]
_RESNET = {"encoder": "resnet18-imagenet+64px"}
_PIECE_ROWS = 60


class Case(NamedTuple):
    file: str
    split: Split
    options: dict[str, Any] = {}  # noqa: RUF012
    partitions: int = 5
    of_kinds: bool = False  # whether DDOME is expected to route


def named(column: str, **options: Any) -> Split:
    return lambda study, file, seed: study.data(file, client_column=column, seed=seed, **options)


def in_turn(column: str, sites: Callable[[Path], list[str]], **options: Any) -> Split:
    """Leaves out one site in each partition."""

    def split(study: Study, file: Path, seed: int) -> Path:
        names = sites(file)
        unseen = names[seed % TUNING_SEED % len(names)]
        return study.data(file, client_column=column, unseen_ids=unseen, seed=seed, **options)

    return split


def hospitals(file: Path) -> list[str]:
    return sorted({line.partition(",")[0] for line in file.read_text().splitlines()[1:]})


def photo_sources(file: Path) -> list[str]:
    return [*map(str, np.unique(np.load(file)["client"]))]


def photo_pieces(study: Study, file: Path, seed: int) -> Path:
    """Cuts each photo source into small clients, so that the clients are of four kinds."""
    path = study.out / f"photo-pieces-{seed}.npz"
    if not path.exists():
        arrays, random = np.load(file), np.random.default_rng(seed)
        piece = np.zeros(len(arrays["y"]), int)
        for number, source in enumerate(np.unique(arrays["client"])):
            rows = random.permutation(np.flatnonzero(arrays["client"] == source))
            piece[rows] = 100 * number + np.arange(len(rows)) % (len(rows) // _PIECE_ROWS)
        np.savez(path, x=arrays["x"], y=arrays["y"], client=piece)
    return study.data(path, client_column="client", seed=seed)


def fashion(scheme: str) -> Split:
    return lambda study, file, seed: study.data(
        halved(study, file), scheme=scheme, seed=seed, **GENERATED
    )


def news(study: Study, file: Path, seed: int) -> Path:
    return study.data(file, text="title,text", clients=30, seed=seed)


CASES = {
    "uci_har": Case("uci_har.csv.gz", named("subject", label="activity")),
    "daily_sports": Case(
        "daily_sports.csv.gz", named("subject", label="activity", unseen_clients=2)
    ),
    "mnist_by_writer": Case("mnist_by_writer.npz", named("client")),
    "gas_drift": Case(
        "gas_drift.csv.gz", named("batch", label="gas", drop="concentration", unseen_clients=2)
    ),
    "heart_disease": Case(
        "heart_disease.csv", in_turn("hospital", hospitals, label="disease"), partitions=4
    ),
    "office_caltech": Case(
        "office_caltech10_64.npz", in_turn("client", photo_sources), _RESNET, partitions=4
    ),
    "fashion_labels": Case("fashion_mnist.npz", fashion("labels:4")),
    "fashion_domains": Case("fashion_mnist.npz", by_column, of_kinds=True),
    "fashion_iid": Case("fashion_mnist.npz", fashion("iid")),
    "office_pieces": Case("office_caltech10_64.npz", photo_pieces, _RESNET, of_kinds=True),
    "writers_cnn": Case("mnist_by_writer.npz", named("client"), {"model": "cnn"}),
    "news_bert": Case(
        "ag_news_7600.csv", news, {"model": "bert-tiny", "max_tokens": 48, "rounds": 10}
    ),
}


def runs(given: argparse.Namespace, name: str, options: dict[str, Any]) -> list[Summary]:
    """Trains one method on each partition of a case."""
    name, _, count = name.partition(":")
    case, first = CASES[name], TUNING_SEED if given.tuning else 0
    seeds = range(first, first + int(count or case.partitions))
    return [run(given.study, given.data, case, seed, options) for seed in seeds]


def run(study: Study, folder: Path, case: Case, seed: int, options: dict[str, Any]) -> Summary:
    """A DDOME that plans one expert is FedAvg bit for bit, so FedAvg's run stands for it."""
    data = case.split(study, folder / case.file, seed)
    rarely = {"checkpoint_every": 200, "validate_every": 200}  # neither changes the last round
    shared = {"seed": seed, **rarely, **case.options}
    if options["method"] == "ddome" and options.keys() <= {"method", "adapt"} and not case.of_kinds:
        plan = study.run(data, **{**shared, "method": "ddome", "rounds": 0})["plan"]
        if plan["experts"] == 1:
            return {**study.run(data, **{**shared, **options, "method": "fedavg"}), "plan": plan}
    return study.run(data, **{**shared, **options})


def print_table(given: argparse.Namespace) -> None:
    """Prints FedAvg's figure, then each method's paired difference from it."""
    variants = read_variants(given.methods.split(","), {}, {}, ())

    def figures(name: str, options: dict[str, Any]) -> list[float]:
        found = runs(given, name, options)
        return [(one["validation"] if given.tuning else one)[given.figure] for one in found]

    header("clients", "partitions", "fedavg", *(variant.name for variant in variants))
    for name in given.datasets.split(","):
        plain, cells = figures(name, {"method": "fedavg"}), []
        for variant in variants:
            own = figures(name, variant.options)
            gain = with_interval([a - b for a, b in zip(own, plain, strict=True)], "+")
            cells.append(f"{100 * statistics.fmean(own):.1f} ({gain})")
        row(name.partition(":")[0], len(plain), with_interval(plain), *cells)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--out",
        dest="study",
        type=lambda path: Study(Path(path)),
        required=True,
        help="keeps the runs",
    )
    parser.add_argument("--datasets", default=",".join(CASES), help=", ".join(CASES))
    parser.add_argument("--methods", default="fedavg+adapt,ddome,ddome+adapt")
    parser.add_argument("--figure", default="accuracy", help="or another, such as worst_tenth")
    parser.add_argument("--tuning", action="store_true")
    return parser


if __name__ == "__main__":
    print_table(argument_parser(__doc__).parse_args())
