"""Scores a byte trigram on a next-token dataset, under the protocols of `fedweave train`.

It is interpolated Kneser-Ney, counted on all the text that a run trains on, pooled. In its favour,
each protocol gets the discount that suits it best. As in a run, a text's end counts as a byte.

    .venv/bin/python benchmarks/trigram.py DATA
"""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from pipelines.data.dataset import Dataset

END, TOKENS = 256, 257


def trigrams(dataset: Dataset, *parts: int, share: str = "main") -> tuple[np.ndarray, ...]:
    (texts,) = dataset.read(*parts, share=share).inputs.values()
    rows = [np.array([END, END, *text.encode(), END]) for text in texts]
    return tuple(np.concatenate([row[n : len(row) - 2 + n] for row in rows]) for n in range(3))


def kneser_ney(counts: np.ndarray, discount: float) -> np.ndarray:
    """Returns the probabilities of the last axis, given the others."""
    shorter = kneser_ney((counts > 0).sum(0), discount) if counts.ndim > 1 else 1 / TOKENS
    total = counts.sum(-1, keepdims=True)
    kept = (np.maximum(counts - discount, 0) / np.maximum(total, 1)).astype(np.float32)
    return kept + (1 - kept.sum(-1, keepdims=True)) * shorter


def main(dataset: Dataset) -> None:
    training, counts = dataset.numbers("anchor", "train"), np.zeros([TOKENS] * 3, np.int32)
    np.add.at(counts, trigrams(dataset, *training, *dataset.pools["pretrain"]["parts"]), 1)
    protocols = {
        "validation": [trigrams(dataset, client) for client in dataset.numbers("validation")],
        "unseen_clients": [trigrams(dataset, client) for client in dataset.numbers("unseen")],
        "own_test": [trigrams(dataset, client, share="test") for client in training],
        "global_test": [trigrams(dataset, *training, share="test")],
    }
    by_discount = []
    for discount in (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 1.0):
        table = kneser_ney(counts, discount)
        scores = {
            name: round(float(np.mean([-np.log2(table[seen]).mean() for seen in clients])), 3)
            for name, clients in protocols.items()
        }
        by_discount.append(scores)
    print({name: min(scores[name] for scores in by_discount) for name in protocols})


if __name__ == "__main__":
    main(Dataset(Path(sys.argv[1])))
