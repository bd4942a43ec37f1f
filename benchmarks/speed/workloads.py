"""The work that every contender does, and how it answers `race.py`. It needs only NumPy."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

BATCH, RATE, TEST_ROWS = 32, 0.05, 2000
CORES = len(os.sched_getaffinity(0))
Rows = tuple[np.ndarray, np.ndarray]


class Workload(NamedTuple):
    """FedAvg with every client in every round: one epoch of plain SGD, in batches of 32."""

    model: str
    data: str
    clients: int
    examples: int  # of each, or for the table their mean
    rounds: int
    target: float | None  # the accuracy whose time from launch is reported


WORKLOADS = {
    "tiny": Workload("mlp", "table", 200, 40, 12, 0.3),
    "many": Workload("mlp", "fashion", 200, 20, 6, 0.4),
    "mlp": Workload("mlp", "fashion", 10, 512, 16, 0.78),
    "cnn": Workload("cnn", "fashion", 10, 512, 10, 0.7),
    "resnet8": Workload("resnet8", "cifar", 10, 64, 8, None),
    "resnet18": Workload("resnet18", "cifar", 10, 64, 6, None),
}
FEDWEAVE_MODELS = {"resnet8": "resnet8-16+gn", "resnet18": "resnet18+gn"}  # where the names differ


def check_device(contender: str, is_on_gpu: bool) -> None:
    """Stops a race on a GPU in which one side would fall back to the CPU unnoticed."""
    if os.environ.get("RACE_ON_GPU") and not is_on_gpu:
        raise SystemExit(f"{contender} finds no GPU. Check its CUDA libraries, or leave out --gpu.")


def load(name: str, path: str) -> tuple[list[Rows], Rows]:
    """Each client's rows and the test rows, as floats. Images are NHWC."""
    work = WORKLOADS[name]
    if work.data == "table":
        return _table(work)
    file = np.load(path) if path else _noise(work)

    def rows(split: str, count: int) -> Rows:
        x = file[f"x_{split}"][:count].astype(np.float32) / 255 - 0.5
        return x.reshape(*x.shape[:3], -1), file[f"y_{split}"][:count].ravel().astype(np.int32)

    parts = (np.split(part, work.clients) for part in rows("train", work.clients * work.examples))
    return list(zip(*parts, strict=True)), rows("test", TEST_ROWS)


def _noise(work: Workload) -> dict[str, np.ndarray]:
    """Makes up images of the right shape, which take as long to train on as real ones."""
    random, count = np.random.default_rng(0), max(work.clients * work.examples, TEST_ROWS)
    shape = (28, 28) if work.data == "fashion" else (32, 32, 3)
    x, y = random.integers(256, size=(count, *shape), dtype="u1"), random.integers(10, size=count)
    return {"x_train": x, "y_train": y, "x_test": x, "y_test": y}


def _table(work: Workload) -> tuple[list[Rows], Rows]:
    """Makes up 16 columns and 10 classes. Clients differ in size, and take one to three steps."""
    random = np.random.default_rng(0)
    rule = random.normal(size=(16, 10))

    def rows(count: int) -> Rows:
        x = random.normal(size=(count, 16)).astype(np.float32)
        return x, (x @ rule).argmax(axis=1).astype(np.int32)

    sizes = random.integers(work.examples // 4, work.examples * 7 // 4 + 1, work.clients)
    return [*map(rows, sizes)], rows(TEST_ROWS)


def drawn_weights(moments: Sequence[Any]) -> list[np.ndarray]:
    """Draws the same weights on any machine, from each tensor's shape, mean and deviation."""
    random = np.random.RandomState(0)
    return [np.float32(random.normal(mean, spread, shape)) for shape, mean, spread in moments]


def sampled(before: Sequence[Any], after: Sequence[Any]) -> np.ndarray:
    """Returns the change in each tensor: all of a small one, and 20,000 numbers of a large one."""
    random = np.random.RandomState(0)
    changes = (np.ravel(np.asarray(new) - old) for old, new in zip(before, after, strict=True))
    return np.concatenate([random.permutation(change)[:20_000] for change in changes])


def distance(update: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(update - expected) / np.linalg.norm(expected))


class Turns:
    """A contender calls `between_rounds` before its first round and after each. It waits there
    while the others have their turns."""

    def __init__(self) -> None:
        self._answers = os.fdopen(int(os.environ["RACE_ANSWERS"]), "w", buffering=1)
        self._started = time.perf_counter()

    def between_rounds(self, accuracy: Callable[[], float]) -> bool:
        """Whether to go on."""
        print(time.perf_counter() - self._started, file=self._answers)
        while (word := sys.stdin.readline().strip()) == "accuracy":
            print(float(accuracy()), file=self._answers)
        self._started = time.perf_counter()
        return word == "round"
