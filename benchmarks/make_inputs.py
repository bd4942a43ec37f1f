"""Makes an input file that a study needs, from the public data in the same folder.

    python benchmarks/make_inputs.py data/fashion_14px.npz

The file's name says what to make. An existing file is left as it is.
"""

import argparse
import csv
import functools
import gzip
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]
Table = list[list[object]]  # with its header
CLIENTS_PER_DOMAIN = 26


def halved(images: np.ndarray) -> np.ndarray:
    """Halves the images' sides, which makes a hundred runs affordable."""
    count, height, width = images.shape[:3]
    blocks = images.reshape(count, height // 2, 2, width // 2, 2, -1)
    return blocks.mean(axis=(2, 4)).round().astype(np.uint8).squeeze()


def fashion_14px(data: Path) -> Arrays:
    arrays = np.load(data / "fashion_mnist.npz")
    return {"x": halved(arrays["x_train"]), "y": arrays["y_train"].ravel()}


def cifar10_16px(data: Path) -> Arrays:
    arrays = np.load(data / "cifar10_small.npz")
    images = {name: halved(arrays[name]) for name in ("x_train", "x_test")}
    return images | {name: arrays[name].ravel() for name in ("y_train", "y_test")}


def subset(data: Path, file: str, **counts: int) -> Arrays:
    """Keeps a random few rows of each split in `counts`, and all of any other."""
    arrays = dict(np.load(data / file))
    for split, count in counts.items():
        rows = np.random.default_rng(0).permutation(len(arrays[f"y_{split}"]))[:count]
        arrays |= {name: arrays[name][rows] for name in (f"x_{split}", f"y_{split}")}
    return arrays


def _sites_with_four_labels(y: np.ndarray, sites: int, random: np.random.Generator) -> np.ndarray:
    holds = np.array([random.permutation(10) < 4 for _ in range(sites)])
    site = np.zeros(len(y), int)
    for label in range(10):
        site[y == label] = random.choice(np.flatnonzero(holds[:, label]), (y == label).sum())
    return site


def _seen_in_domains(x: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Gives the images a quarter turn for each domain, and inverts them from the fifth on."""
    for number in np.unique(domain):
        turned = np.rot90(x[domain == number], number % 4, (1, 2))
        x[domain == number] = 255 - turned if number >= 4 else turned
    return x


def fashion_views(data: Path) -> Arrays:
    """Makes 130 sites, each with four labels and a random one of five domains."""
    (x, y), random = fashion_14px(data).values(), np.random.default_rng(0)
    site = _sites_with_four_labels(y, 130, random)
    return {"x": _seen_in_domains(x, random.permutation(130)[site] % 5), "y": y, "site": site}


def fashion_domains(data: Path, count: int) -> Arrays:
    """Makes five or six domains. The first five have the same sites in both cases."""
    x, y = fashion_14px(data).values()
    site = _sites_with_four_labels(y, 6 * CLIENTS_PER_DOMAIN, np.random.default_rng(0))
    domain = site // CLIENTS_PER_DOMAIN
    kept = domain < count
    return {"x": _seen_in_domains(x, domain)[kept], "y": y[kept], "site": site[kept]}


def office_pieces(data: Path) -> Arrays:
    """Cuts each source of photos into clients of about 60, so that there are four kinds."""
    arrays, random = np.load(data / "office_caltech10_64.npz"), np.random.default_rng(0)
    piece = np.zeros(len(arrays["y"]), int)
    for number, source in enumerate(np.unique(arrays["client"])):
        rows = random.permutation(np.flatnonzero(arrays["client"] == source))
        piece[rows] = 100 * number + np.arange(len(rows)) % (len(rows) // 60)
    return {"x": arrays["x"], "y": arrays["y"], "client": piece}


def office_silos(data: Path) -> Arrays:
    """Keeps 150 random photos of each source."""
    arrays = np.load(data / "office_caltech10_64.npz")
    order = np.random.default_rng(0).permutation(len(arrays["y"]))
    sources = arrays["client"][order]
    rows = np.concatenate([order[sources == source][:150] for source in np.unique(sources)])
    return {name: arrays[name][rows] for name in ("x", "y", "client")}


def text_pieces(data: Path) -> Table:
    """Cuts a third of each source's passages into five consecutive clients."""
    by_source: dict[str, list[str]] = {}
    with gzip.open(data / "text_domains.csv.gz", "rt", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            by_source.setdefault(row["client"], []).append(row["text"])
    table: Table = [["client", "text"]]
    for source, passages in by_source.items():
        texts = passages[::3]
        table += [[f"{source}-{n * 5 // len(texts)}", text] for n, text in enumerate(texts)]
    return table


def news_and_number(data: Path) -> Table:
    """Makes up a number for each news item, and a label that depends on it and on the topic."""
    with (data / "ag_news_7600.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    raised_topics = sorted({row["label"] for row in rows})[:2]
    numbers = np.random.default_rng(0).normal(0, 1.5, len(rows)).round(3)
    table: Table = [["text", "number", "label"]]
    for row, number in zip(rows, numbers, strict=True):
        is_up = number + (1 if row["label"] in raised_topics else -1) > 0
        table.append([f"{row['title']} {row['text']}", number, "up" if is_up else "down"])
    return table


MAKERS = {
    "cifar10_16px.npz": cifar10_16px,
    "cifar10_500.npz": functools.partial(subset, file="cifar10_small.npz", train=500, test=200),
    "fashion_14px.npz": fashion_14px,
    "fashion_3000.npz": functools.partial(subset, file="fashion_mnist.npz", train=3000),
    "fashion_4444.npz": functools.partial(subset, file="fashion_mnist.npz", train=4444),
    "fashion_20000.npz": functools.partial(subset, file="fashion_mnist.npz", train=20_000),
    "fashion_five_domains.npz": functools.partial(fashion_domains, count=5),
    "fashion_six_domains.npz": functools.partial(fashion_domains, count=6),
    "fashion_views.npz": fashion_views,
    "news_and_number.csv": news_and_number,
    "office_pieces.npz": office_pieces,
    "office_silos.npz": office_silos,
    "text_pieces.csv": text_pieces,
}


def make(path: Path) -> Path:
    if path.exists():
        return path
    content = MAKERS[path.name](path.parent)
    if isinstance(content, dict):
        np.savez(path, **content)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(content)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path, help="named one of:\n" + "\n".join(MAKERS))
    path = parser.parse_args().file
    if path.name not in MAKERS:
        parser.error(f"there is no recipe for {path.name}")
    make(path)
