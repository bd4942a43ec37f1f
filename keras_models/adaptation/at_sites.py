"""What a real site leaves out of the sums from which `--adapt` is fitted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.adaptation import statistics
from keras_models.adaptation.statistics import Sums
from keras_models.base import screening
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.base import Task, count


def site_terms(features: Any, labels: Any, is_counted: Any, has_mean: Any) -> Sums:
    """Returns a client's sums without some classes' counts, and without some classes' moments.

    A class of which the client has only a few rows has no moments either, since its mean would be
    found among the directions of `mean_products`.
    """
    classes = is_counted.shape[0]
    has_mean = tf.logical_and(has_mean, count(tf.convert_to_tensor(labels), classes) >= MIN_PEOPLE)
    sums = statistics.client_sums(features, labels, classes, has_mean)
    counted = tf.cast(is_counted, tf.float64)
    return sums._replace(rows=sums.rows * counted, squared_rows=sums.squared_rows * counted)


class SiteStatistics:
    """The compressed features, the labels and the people of each of a site's clients.

    `inputs` is how many numbers the model reads of a row.
    """

    def __init__(
        self,
        features: Sequence[Any],
        labels: Sequence[Any],
        people: Sequence[Any],
        classes: int,
        inputs: int,
    ) -> None:
        self._clients, self._classes = [*zip(features, labels, strict=True)], classes
        by_client = [y[:, None] == np.arange(classes) for y in labels]
        in_means = [cells & (cells.sum(axis=0) >= MIN_PEOPLE) for cells in by_client]
        self._in_counts, self._in_means = np.vstack(by_client), np.vstack(in_means)
        self._features, self._people, self._inputs = (
            np.vstack(features),
            np.concatenate(people),
            inputs,
        )
        counts = map(screening.people_behind, in_means, people)
        exposed = [rows & screening.are_few(n) for rows, n in zip(in_means, counts, strict=True)]
        self._shows_a_mean = screening.few_clients_show(exposed, people).any()

    def people_by_cell(self) -> np.ndarray:
        """Counts the people behind each class's count, each class's mean, and each unit."""
        shown = self._shown_units(np.ones(self._classes, bool))
        in_units = (self._features != 0) & shown
        cells = np.hstack([self._in_counts, self._in_means & shown.any(), in_units])
        return screening.people_behind(cells, self._people)

    def without(self, is_rare: np.ndarray) -> dict[str, Any]:
        """Returns the site's `sums` without these cells, and 1 for each of its `hidden_units`."""
        is_counted, has_mean, units = np.split(~is_rare, [self._classes, 2 * self._classes])
        has_mean &= is_counted
        shown = units & self._shown_units(has_mean)
        terms = [site_terms(x * shown, y, is_counted, has_mean) for x, y in self._clients]
        sums = Sums._make(np.sum(parts, axis=0) for parts in zip(*terms, strict=True))
        return {"sums": sums, "hidden_units": np.int32(~shown)}

    def _shown_units(self, has_mean: np.ndarray) -> np.ndarray:
        rows = (self._in_means & has_mean).any(axis=1)
        behind = screening.people_behind(self._in_means & has_mean, self._people)
        if self._shows_a_mean or screening.are_few(behind).any():
            rows[:] = False
        return screening.shown_units(self._features[rows], self._people[rows], self._inputs)


def judges(
    task: Task, metric: str, labels: Sequence[Any], people: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Marks the clients of a site whose losses may leave, and those whose gains in `metric` may."""

    def lacks_metric(targets: np.ndarray, behind: np.ndarray) -> bool:
        return metric in task.withheld(targets, behind).metrics

    def without_few(are_exposed: np.ndarray) -> np.ndarray:
        """A sum of gains and one of their squares can be solved for a few clients."""
        rows = [np.full([len(y), 1], flag) for y, flag in zip(labels, are_exposed, strict=True)]
        return ~(are_exposed & screening.few_clients_show(rows, people))

    everyone = np.concatenate(people)
    are_small = screening.are_few(np.array([len(np.unique(behind)) for behind in people]))
    # A site with too few people in all is hidden among other sites, or else withheld by its gate.
    are_small &= len(np.unique(everyone)) >= MIN_PEOPLE
    has_gains = without_few(are_small | [*map(lacks_metric, labels, people)])
    return without_few(are_small), has_gains & (not lacks_metric(np.concatenate(labels), everyone))
