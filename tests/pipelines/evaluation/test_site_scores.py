"""Scores through the sites' gates. Each model is the identity, so a row's input is its output."""

import functools

import keras
import numpy as np
import pytest
import tree
from sklearn import metrics

from keras_models.core.network import Network
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from keras_models.tasks.registry import build_task, with_task
from pipelines.evaluation import scores
from support.bare_sites import Sites
from tff_algos.analytics.evaluation import build_evaluation, build_pooled_evaluation

NAMES = ["x", "y", "z"]
HIDING = {site: {"hides_own_terms": True} for site in "abcd"}


@functools.cache
def built(kind, build, **options):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(3)])
    model.set_weights([np.eye(3), np.zeros(3)])
    network = Network(with_task(model, build_task({"kind": kind}, 3)))
    query = build(SingleModel(network, adapt=False), np.array([5, 3, 2]), remote=True, **options)
    return network.task, query, Parameters(network.get_weights(), {"label_mix": np.ones(3, "f")})


def scored(rows, kind="classification", pooled=False, **layout):
    """Returns the figures, and the result from which the coordinator made them."""
    build = build_pooled_evaluation if pooled else build_evaluation
    task, query, parameters = built(kind, build, **({} if pooled else {"detailed": True}))
    sites = Sites(query, {"rows": rows}, **{"people": [len(y) for _, y in rows], **layout})
    result = dict(sites(parameters))
    parties = [{"id": s, "clients": len(c)} for s, c in zip("abcd", sites.clients, strict=False)]
    if pooled:
        figures = scores.pooled_at_sites(task, result["states"], NAMES)
    else:
        figures = scores.by_client(task, result, sites.names, NAMES)
    return scores.coverage(parties, result, sites.missing) | figures, result


def classes(*counts, seed=0):
    y = np.repeat(np.arange(3, dtype=np.int32), counts)
    return np.float32(np.eye(3)[y] + np.random.default_rng(seed).normal(size=[len(y), 3])), y


def numbers(count, seed=0):
    return tuple(np.float32(np.random.default_rng(seed).normal(size=[2, count, 3])))


def accuracy(*rows):
    return np.mean(np.concatenate([x.argmax(axis=1) == y for x, y in rows]))


def assert_same(first, second):
    tree.map_structure(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_rare_class_and_one_more_are_withheld_and_accuracy_covers_all_rows(pooled):
    rows = [classes(20, 9, 2), classes(10, 10, 10, seed=1)]
    figures, _ = scored(rows, pooled=pooled)
    mean = accuracy(*rows) if pooled else np.mean([*map(accuracy, rows)])
    (x, y), (other_x, other_y) = rows
    assert figures["accuracy"] == pytest.approx(mean) and figures["examples"] == 61
    assert figures["macro_f1"] == pytest.approx(
        metrics.f1_score(other_y, other_x.argmax(axis=1), average="macro")
    )
    confusion = metrics.confusion_matrix(other_y, other_x.argmax(axis=1))
    confusion[0] += np.bincount(x[y == 0].argmax(axis=1), minlength=3)
    assert figures["confusion"] == confusion.tolist()
    assert figures["recall_by_class"]["z"] == pytest.approx(confusion[2, 2] / 10)
    assert len(figures["partial"]) + figures["unnamed_partial"] == 1


@pytest.mark.parametrize("pooled", [False, True])
def test_nothing_tells_how_the_withheld_rows_divide_into_classes(pooled):
    """A row that changes its class and its outputs alike keeps its loss."""
    x, y = classes(20, 9, 2)
    x[y > 0] += 9 * np.eye(3, dtype="f")[y[y > 0]]
    x[-1] = 0, 0, 9
    moved_x, moved_y = x.copy(), y.copy()
    moved_x[-1], moved_y[-1] = (0, 9, 0), 1
    _, before = scored([(x, y)], pooled=pooled)
    _, after = scored([(moved_x, moved_y)], pooled=pooled)
    tree.map_structure(functools.partial(np.testing.assert_allclose, atol=1e-6), before, after)


def test_a_class_of_one_person_with_many_rows_is_rare():
    figures, _ = scored([classes(10, 10, 10)], people=[[*range(20), *[20] * 10]])
    site = figures["clients"]["a"]
    assert site["rarest_class"] is None and site["balanced_accuracy"] is None
    assert site["intervals"]["balanced_accuracy"] is None and site["intervals"]["accuracy"]


def test_a_constant_model_never_seems_to_beat_the_estimated_guess():
    x, y = classes(28, 1, 1)
    figures, _ = scored([(np.float32(0 * x + [1, 0, 0]), y)])
    assert figures["trivial"]["accuracy"] == figures["accuracy"] == pytest.approx(28 / 30)
    figures, _ = scored([(np.eye(3, dtype="f")[y], y)])
    assert figures["trivial"]["accuracy"] == 0.5  # the first class's share of the label counts


def test_sites_that_hide_their_scores_get_the_same_means_from_sums():
    rows = [classes(8, 9, 10, seed=seed) for seed in range(4)]
    (hidden, result), (shown, _) = scored(rows, **HIDING), scored(rows)
    assert result["scores"] == [None] * 4 and hidden["unshown"] == [*"abcd"]
    assert hidden["accuracy"] == pytest.approx(np.mean([*map(accuracy, rows)]))
    for name in ("balanced_accuracy", "log_loss", "recall_by_class", "trivial"):
        assert hidden[name] == pytest.approx(shown[name])


def test_a_class_that_only_one_hiding_site_has_is_withheld():
    figures, _ = scored([classes(20, 9, 8), classes(10, 10, 0), classes(10, 10, 0)], **HIDING)
    assert np.sum(figures["confusion"], axis=1).tolist() == [40, 20, 0]


@pytest.mark.parametrize("pooled", [False, True])
def test_where_nobody_may_be_scored_every_figure_is_absent(pooled):
    figures, _ = scored([classes(1, 1, 1), classes(2, 1, 0)], pooled=pooled)
    assert figures["left_out"] == ["a", "b"] and not figures["scored"]
    assert [figures[name] for name in ("accuracy", "log_loss", "macro_f1")] == [None] * 3


def test_a_site_gives_the_mean_over_its_clients_unless_that_singles_one_out():
    rows = [classes(30, 30, 30), classes(6, 6, 6, seed=1), classes(1, 0, 0, seed=2)]
    figures, _ = scored(rows, clients=[[0, 1]])
    assert figures["accuracy"] == pytest.approx(np.mean([*map(accuracy, rows[:2])]), abs=1e-4)
    figures, _ = scored(rows, clients=[[0, 2]])
    assert figures["accuracy"] == pytest.approx(accuracy(rows[0], rows[2]), abs=1e-4)


def test_the_mean_and_the_pooled_error_can_not_be_solved_for_one_client():
    """Each client is one person, and only the first has another number of rows."""
    rows = [numbers(3), *(numbers(10, seed) for seed in range(1, 8))]
    layout = {"clients": [[*range(8)]], "people": [[0] * len(y) for _, y in rows]}
    means, pooled = (scored(rows, "regression", pooled, **layout)[0] for pooled in (False, True))
    assert means["trivial"]["mae"] == pytest.approx(pooled["trivial"]["mae"], rel=1e-3)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("others", [np.nan, 15.0, "varied"])
def test_a_target_that_one_person_has_is_in_no_score(others, pooled):
    x, y = numbers(30)
    y[:, 2] = y[:, 2] if others == "varied" else others
    results = []
    for secret in (700, 900):
        y[0, 2] = secret
        figures, result = scored([(x, y)], "regression", pooled)
        results.append(result)
    assert_same(*results)
    assert figures["mae"] == pytest.approx(np.abs(x - y)[:, :2].mean())
    assert figures["mae_by_target"]["z"] is None


@pytest.mark.parametrize("pooled", [False, True])
def test_a_rare_label_counts_only_in_micro_f1(pooled):
    x, _ = numbers(40)
    y = np.float32(np.arange(40)[:, None] < [20, 8, 1])
    figures, _ = scored([(x, y)], "multilabel", pooled)
    assert figures["micro_f1"] == pytest.approx(metrics.f1_score(y, x > 0, average="micro"))
    shown = pytest.approx(metrics.f1_score(y[:, 0], x[:, 0] > 0))
    assert figures["f1_by_label"] == {"x": shown, "y": None, "z": None}
    assert figures["macro_f1"] is None and figures["auc"] is None
