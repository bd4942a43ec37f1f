import numpy as np
import pytest
from scipy import stats

from pipelines.evaluation.scores import client_interval
from pipelines.experiments.intervals import over_clients
from pipelines.experiments.results import Results


def ranked(metric="r2", **values):
    costs = {"rounds": 1, "bytes_down": 0, "bytes_up": 0, "seconds": 0}
    summaries = {
        name: [
            [{"method": name, "protocols": {"own_test": {metric: score}}, **costs}]
            for score in scores
        ]
        for name, scores in values.items()
    }
    return Results(summaries, metric).standings()["own_test"]


@pytest.mark.parametrize("count", [2, 3, 20])
def test_intervals_agree_with_scipy(count, random):
    a, b = random.uniform(-900, -800, count), random.uniform(-2000, -1900, count)
    found = ranked(b=b, a=a)
    for row, scores in zip(found["methods"], (a, b), strict=True):
        expected = stats.t.interval(0.95, count - 1, scores.mean(), stats.sem(scores))
        np.testing.assert_allclose(row["interval"], expected)
    (difference,) = found["differences"]
    expected = stats.t.interval(0.95, count - 1, (a - b).mean(), stats.sem(a - b))
    np.testing.assert_allclose(difference["interval"], expected)
    assert difference["clear"] == (stats.ttest_rel(a, b).pvalue < 0.05)


def test_an_interval_stays_within_the_range_of_its_metric():
    found = ranked("auc", a=[0.99, 0.6], b=[0.1, 0.9])
    assert found["methods"][0]["interval"] == [0, 1]
    assert found["differences"][0]["interval"] == [-1, 1]


def test_more_repeats_on_the_same_clients_leave_the_doubt_about_clients(random):
    scores = random.uniform(size=8)
    expected = stats.t.interval(0.95, 7, scores.mean(), stats.sem(scores))
    np.testing.assert_allclose(over_clients([dict(enumerate(scores))] * 50)["interval"], expected)


def test_splits_that_share_rows_get_the_corrected_variance(random):
    scores = random.uniform(size=10)
    found = over_clients([{"a": score, "b": score + 1} for score in scores], overlap=0.25)
    assert found["error"] == pytest.approx(np.sqrt((0.1 + 0.25) * scores.var(ddof=1)))


@pytest.mark.parametrize(("of_runs", "of_clients"), [(0, 0), (1, 0), (0, 1), (0.3, 1)])
def test_noise_alone_seldom_gives_a_clear_difference(of_runs, of_clients, random):
    def is_clear():
        gaps = random.normal(size=(3, 12)) + of_runs * random.normal(size=(3, 1))
        gaps += of_clients * random.normal(size=12)
        low, high = over_clients([dict(enumerate(row)) for row in gaps.tolist()])["interval"]
        return low * high > 0

    assert np.mean([is_clear() for _ in range(600)]) < 0.1


def test_a_winner_is_clearly_ahead_of_every_federated_method():
    best, behind, near = [0.5, 0.7, 0.9], [0.48, 0.681, 0.879], [0.6, 0.6, 0.8]
    assert ranked(a=best, b=behind, centralized=[1, 1, 1])["winner"] == "a"
    assert ranked(a=best, b=behind, c=near)["winner"] is None
    assert ranked(a=best, same=best)["winner"] is None
    assert ranked(a=[0.9], b=[0.1])["winner"] is None


def test_a_repeat_without_the_metric_is_left_out_of_its_pairs():
    found = ranked(a=[0.5, None, 0.7], b=[0.4, 0.9, 0.2])
    assert found["differences"][0]["mean"] == pytest.approx(0.3)


def test_the_lowest_error_wins():
    found = ranked("rmse", high=[5, 7, 9], low=[4, 6.1, 7.9])
    assert found["winner"] == "low" and found["differences"][0]["mean"] == pytest.approx(-1)


@pytest.mark.parametrize(("metric", "score"), [("accuracy", 1.0), ("rmse", 2.0), ("r2", 0.5)])
def test_repeats_that_agree_on_few_rows_leave_an_interval(metric, score):
    def widths(rows):
        scores = {"protocols": {"own_test": {"clients": {"a": {metric: score, "examples": rows}}}}}
        results = Results({name: [[scores]] * 3 for name in "ab"}, metric)
        found = results.estimate("a", "own_test"), results.difference("a", "b", "own_test")
        return np.ptp([estimate["interval"] for estimate in found], axis=1)

    assert (widths(5) > 5 * widths(500)).all() and widths(500).all()
    if metric == "accuracy":
        assert widths(5)[0] == pytest.approx(
            1 - stats.binomtest(5, 5).proportion_ci(method="wilson").low
        )


def test_a_clients_interval_counts_people_and_not_their_rows():
    client = {"accuracy": 0.75, "examples": 48, "rarest_class": 12, "people": 8}
    expected = stats.binomtest(6, 8).proportion_ci(method="wilson")
    assert client_interval("accuracy", client, 0.05) == pytest.approx(expected)
