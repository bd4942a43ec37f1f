"""The three noisy questions that a private run may ask of clients' rows, and who answers them.

A *member* is what ε protects: a person, or a client. Each gives one of its rows, drawn at random,
so it changes one count of each column by 1, however many rows it has and whatever is in them.
A question names its `noise`, and the answer scales that by the root of the number of columns.
"""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any, Protocol

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.targets import classes_held
from pipelines.data.dataset import Dataset, Examples
from pipelines.data.schema import channels
from pipelines.data.schema.statistics import Feature
from tff_algos.core import noise

Question = dict[str, Any]
Sample = dict[str, np.ndarray]  # by column, a cell for each member
CLASS = "_class"  # the column of a sample that has the class's number
# These names are asked about whatever the rows hold, so listing one needs only a low threshold.
_USUAL_NAMES = ("", *"0123456789", "yes", "no", "true", "false", "male", "female", "m", "f")
_USUAL_DEVIATIONS = 3.0
_ROWS_AT_ONCE = 20_000


class Holders(Protocol):
    """Those who hold the members' rows, and add the noise: the sites, or a simulation's clients."""

    def outputs(self) -> list[str]:
        """Lists the task's outputs, without the classes or labels of too few people."""

    def ask(self, question: Question) -> list[Any]:
        """Returns each holder's answer. Where they are clients, they are in the clients' order."""

    def add_up(self, question: Question) -> np.ndarray:
        """Returns the sum of the holders' histograms."""


def target_name(index: int) -> str:
    return f"_target{index}"


def sample_of(examples: Examples, members: np.ndarray, features: list[Feature]) -> Sample:
    """Draws one row of each member. `members` has the number of each row's."""
    order = np.argsort(noise.uniform(len(members)))
    rows = order[np.unique(members[order], return_index=True)[1]]
    sample = {name: cells[rows] for name, cells in examples.inputs.items() if cells.ndim == 1}
    sample |= channels.summaries(features[0], examples.inputs[features[0]["input"]][rows])
    if (labels := examples.labels[rows]).ndim != 2:
        return {**sample, CLASS: labels if labels.ndim == 1 else np.zeros(len(rows))}  # of masks
    return sample | {target_name(index): cells for index, cells in enumerate(labels.T)}


def noisy_answer(question: Question, sample: Sample) -> Any:
    """Answers a question of the kind `size`, `histograms` or `names`. Counts are whole numbers."""
    if question["kind"] == "size":
        return round(len(next(iter(sample.values()))) + float(noise.gaussian(question["noise"])))
    columns = [sample[name] for name in question["columns"]]
    deviation = question["noise"] * math.sqrt(len(columns))
    if question["kind"] == "names":
        chance = question["delta"] / len(columns)
        return [_common_names(cells, deviation, chance) for cells in columns]
    grids = np.broadcast_to(question["grids"], (len(columns), np.shape(question["grids"])[-1]))
    counts = np.array([*map(_histogram, columns, grids)])
    return np.rint(counts + noise.gaussian(deviation, counts.shape)).astype(np.int64)


def _histogram(cells: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Counts the cells that are nearest to each point of the grid, and last the missing ones."""
    cells = cells.astype(float, casting="same_kind")  # so a category fails, whatever its cells
    # In edges that are out of order, one cell's place could depend on the cell before it.
    places = np.searchsorted(np.sort((grid[1:] + grid[:-1]) / 2), cells)
    return np.bincount(np.where(np.isnan(cells), len(grid), places), minlength=len(grid) + 1)


def _common_names(cells: np.ndarray, deviation: float, chance: float) -> list[str]:
    """Lists the names whose noisy count passes a threshold. One that a single member has passes it
    with at most that `chance`. They are sorted, so their order shows nothing."""
    counts = collections.Counter(cell.encode().lower().decode() for cell in cells.tolist())
    names = sorted({*counts, *_USUAL_NAMES})
    usual, other = _USUAL_DEVIATIONS * deviation, 1 - NormalDist().inv_cdf(chance) * deviation
    noisy = np.add([counts[name] for name in names], noise.gaussian(deviation, len(names)))
    thresholds = [max(usual if name in _USUAL_NAMES else other, MIN_PEOPLE) for name in names]
    return [name for name, passes in zip(names, noisy >= thresholds, strict=True) if passes]


class SimulatedHolders:
    """If ε protects people, each client adds its own noise, as a site does. If it protects clients,
    the server is the one holder, as it is for the noise of the rounds."""

    def __init__(self, dataset: Dataset, options: Mapping[str, Any]) -> None:
        self._dataset, self._by_person = dataset, options["privacy_unit"] == "person"

    def outputs(self) -> list[str]:
        dataset = self._dataset
        if not dataset.task.outputs_may_differ:
            return dataset.task.target_names
        is_common = self._survey[1] >= MIN_PEOPLE
        if dataset.manifest["options"]["server_data"]:  # whose classes are public
            for part in dataset.pools["pretrain"]["parts"]:
                is_common[_held_outputs(dataset.read(part).labels)[1]] = True
        return [name for name, common in zip(dataset.classes, is_common, strict=True) if common]

    def ask(self, question: Question) -> list[Any]:
        return [noisy_answer(question, sample) for sample in self._survey[0]]

    def add_up(self, question: Question) -> np.ndarray:
        answers = (noisy_answer(question, sample) for sample in self._survey[0])
        return functools.reduce(np.add, answers)

    @functools.cached_property
    def _survey(self) -> tuple[list[Sample], np.ndarray]:
        """Reads the training rows once, for each holder's sample and each output's people."""
        samples, people, pairs = [], [], []
        for examples, clients in self._batches():
            members = examples.people if self._by_person else clients
            samples.append(sample_of(examples, members, self._dataset.features))
            people.append(np.unique(examples.people))
            rows, outputs = _held_outputs(examples.labels)
            pairs.append(np.stack([outputs, examples.people[rows]], axis=1))
        everyone = np.concatenate(people)
        if self._by_person and len(np.unique(everyone)) < len(everyone):
            raise InputError(
                f"Some people of {self._dataset.path} have rows at several clients, and ε would "
                "not hold for them. Keep each person's rows at one client, and partition again."
            )
        if not self._by_person:
            samples = [{name: np.concatenate([s[name] for s in samples]) for name in samples[0]}]
        held = np.unique(np.concatenate(pairs), axis=0)[:, 0]
        return samples, np.bincount(held, minlength=len(self._dataset.classes))

    def _batches(self) -> Iterator[tuple[Examples, np.ndarray]]:
        """Yields the rows of some training clients at a time, with each row's client."""
        dataset, sizes = self._dataset, dict[int, int]()
        training, rows = dataset.numbers("anchor", "train"), 0
        for number in training:
            sizes[number] = dataset.clients[number]["shares"]["main"]
            rows += sizes[number]
            if self._by_person or rows >= _ROWS_AT_ONCE or number == training[-1]:
                yield dataset.read(*sizes), np.repeat([*sizes], [*sizes.values()])
                sizes, rows = {}, 0


def _held_outputs(labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the row and the number of each class or label that occurs."""
    if labels.ndim > 2:
        return np.nonzero(classes_held(labels, max(labels.max(), 0) + 1))
    return (np.arange(len(labels)), labels) if labels.ndim == 1 else np.nonzero(labels == 1)


def cost_of(question: Mapping[str, Any]) -> dict[str, float]:
    """Returns the `noise` and `delta` for which `noisy_answer` must be charged."""
    delta = question["delta"] if question["kind"] == "names" else 0.0
    return {"noise": float(question["noise"]), "delta": float(delta)}
