"""What fewer than five people have is taken out of a site's training rows, and little else."""

import collections

import numpy as np
import pytest

from keras_models.preprocessing.encoders import WindowEncoder
from keras_models.tasks.registry import build_task
from pipelines.data.dataset import Examples
from pipelines.sites import party_store, rare_values

NAN = np.nan


def _screen(cells, labels=None, people=None, kind="classification", type="number"):
    """Returns the screened column and labels."""
    count = len(cells)
    labels = np.zeros(count, np.int32) if labels is None else np.asarray(labels)
    people = np.arange(count) if people is None else np.asarray(people)
    cells = np.array(cells, {"number": np.float32, "category": object, "image": np.uint8}[type])
    names = ["a", "b"][: labels.shape[1] if labels.ndim > 1 else 2]
    task = build_task({"kind": kind, "names": names}, len(names))
    examples = Examples({"x": cells}, labels, np.arange(count), people)
    before = cells.copy()
    result = rare_values.screened(
        examples, [{"input": "x", "type": type}], task, rare_values.Removed()
    )
    np.testing.assert_array_equal(cells, before)
    return result.inputs["x"], result.labels


def _usual(count):
    return np.linspace(40, 60, count, dtype=np.float32).tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([0] * 30 + [3.5, -1, 7, 2], [0] * 34),
        ([0] * 30 + [3, 4, 5, 6, 7], None),
        ([NAN] * 30 + [1, 2, 3, 4], [NAN] * 34),
        ([NAN] * 5 + [1, 2, 3, 4, 5], None),
        ([*_usual(30), NAN, NAN], [*_usual(30), 50, 50]),
        ([*_usual(30), 9999, -500], [*_usual(30), 50, 50]),
        ([*_usual(30), *[9999] * 5], None),
        ([0] * 30 + [1, 10, 20, 50, 100], [0] * 35),  # without the four extremes, 1 is alone
        ([1, 2, 3, 4, 9999], [NAN] * 5),
    ],
)
def test_a_number_that_would_show_in_a_sum_is_replaced(cells, expected):
    np.testing.assert_allclose(_screen(cells)[0], expected or cells, rtol=1e-6)


def test_many_rows_of_a_few_people_count_as_those_people():
    people = [*np.repeat([0, 1], 50), *range(2, 12)]
    assert not _screen([*_usual(100), *[0] * 10], people=people)[0].any()
    cells = _screen(["x"] * 100 + ["y"] * 10, people=people, type="category")[0]
    assert set(cells) == {"y"}
    labels = np.repeat([0, 1], [100, 10])
    assert (
        rare_values.in_common_classes(labels, np.array(people)).tolist() == (labels == 1).tolist()
    )


def test_a_value_alone_in_its_class_goes_unless_many_people_have_that_value():
    labels = [0] * 20 + [1] * 20
    assert _screen([*_usual(20), 47.25, *[0] * 19], labels)[0].tolist() == [*_usual(20), *[0] * 20]
    assert np.isnan(_screen([*_usual(20), 47.25, *[NAN] * 19], labels)[0][20:]).all()
    flags = [1] * 21 + [0] * 19
    assert _screen(flags, labels)[0].tolist() == flags


@pytest.mark.parametrize("seed", range(3))
def test_no_class_sum_of_a_sparse_column_is_made_of_a_few_peoples_numbers(seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        people = random.integers(0, 60, 150)
        labels, background = people % 3, random.choice([0, NAN])
        is_set = random.random(150) < random.choice([0.02, 0.1, 0.3])
        cells = np.where(is_set, random.lognormal(0, 2, 150), background).astype(np.float32)
        screened = _screen(cells, labels, people)[0]
        is_real = is_set & (screened == cells)
        for rows in (*(is_real & (labels == label) for label in range(3)), np.isnan(screened)):
            assert len(set(people[rows])) not in range(1, 5)


def test_ordinary_numbers_are_left_alone():
    random = np.random.default_rng(0)
    for cells in (random.normal(size=300), random.integers(0, 2, 300), random.random(300)):
        screened = _screen(cells, random.integers(0, 2, 300))[0]
        np.testing.assert_array_equal(screened, cells.astype(np.float32))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 9, "b": 5, "": 5}, {"a": 9, "b": 5, "": 5}),
        ({"a": 9, "b": 3, "B": 2}, {"a": 9, "b": 3, "B": 2}),
        ({"a": 9, "b": 5, "c": 1, "": 3}, {"a": 13, "b": 5}),
        ({"a": 9, "b": 4, "": 1}, {"a": 9, rare_values.RARE: 5}),
    ],
)
def test_rare_categories_are_pooled_or_join_the_commonest(counts, expected):
    cells = [*collections.Counter(counts).elements()]
    assert collections.Counter(_screen(cells, type="category")[0]) == expected


def test_a_mark_on_one_image_is_removed():
    images = np.zeros((20, 2, 2, 1), np.uint8)
    images[:, 0, 0, 0] = range(100, 120)
    marked = images.copy()
    marked[3, 1, 1] = 255
    np.testing.assert_array_equal(_screen(marked, type="image")[0], images)


def test_rare_answers_to_a_label_and_extreme_targets_are_replaced():
    flags = np.float32([[1] * 4 + [0] * 15 + [NAN], [1] * 4 + [0] * 4 + [NAN] * 12]).T
    labels = _screen([0] * 20, flags, kind="multilabel")[1]
    np.testing.assert_array_equal(labels, [[0, NAN]] * 20)
    targets = np.float32([[*_usual(19), 9999], [7.5] + [NAN] * 19]).T
    labels = _screen([0] * 20, targets, kind="regression")[1]
    np.testing.assert_allclose(labels.T, [[*_usual(19), 50], [NAN] * 20], rtol=1e-6)


def test_a_scored_share_loses_only_the_targets_that_a_few_of_its_people_have():
    targets = np.float32([[*_usual(5), 9999], [7.5] + [NAN] * 5]).T
    for count in (6, 3):
        examples = Examples({}, targets[:count], np.arange(count), np.arange(count))
        labels = rare_values.without_scarce_targets(examples, rare_values.Removed()).labels
        np.testing.assert_array_equal(labels.T, [targets[:count, 0], [NAN] * count])


def test_rare_tokens_and_the_end_of_the_longest_text_are_deleted():
    ids = np.array([[1, 2, 0, 0]] * 4 + [[7, 1, 2, 1], [7, 7, 0, 0]])
    removed = rare_values.Removed()
    kept = party_store.screened_tokens(ids, np.arange(6), removed)
    assert kept.tolist() == [[1, 2, 0, 0]] * 5 + [[0] * 4] and removed == {"tokens": 4}
    assert not party_store.screened_tokens(ids, np.array([0, 0, 1, 2, 3, 4]), removed).any()


def test_a_rare_token_is_neither_read_nor_learned_as_a_next_token():
    encoder = WindowEncoder([{"input": "text", "type": "text", "tokenizer": {"length": 4}}])
    x, y, texts = (t.numpy() for t in encoder.windows(["abab"] * 5 + ["aZa", "ZZZZZ"]))
    end = encoder.tokenizer.end
    new_x, new_y = party_store.screened_windows(x, y, texts, end, rare_values.Removed())
    np.testing.assert_array_equal(new_x, np.where(x == ord("Z"), end, x))
    np.testing.assert_array_equal(new_y[texts < 5], y[texts < 5])
    assert ord("Z") not in new_y and new_y[..., 1].any(axis=1).all()
    assert new_y[texts == 5][0].tolist() == [[ord("a"), 1], [0, 0], [ord("a"), 1], [end, 1]]
