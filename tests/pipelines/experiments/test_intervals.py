import numpy as np
import pytest
from scipy import stats

from pipelines.experiments.intervals import standings
from pipelines.reports import markup


def ranked(metric="auc", **values):
    costs = {"rounds": 1, "bytes_down": 0, "bytes_up": 0, "seconds": 0}
    summaries = {
        name: [[{"method": name, "protocols": {"own_test": {metric: one}}, **costs}] for one in own]
        for name, own in values.items()
    }
    return standings(summaries, metric)["own_test"]


@pytest.mark.parametrize("count", [2, 3, 20])
def test_intervals_agree_with_scipy(count, random):
    a, b = random.uniform(0.7, 1, count), random.uniform(0.2, 0.7, count)
    found = ranked(b=b, a=a)
    for row, own in zip(found["methods"], (a, b), strict=True):
        expected = stats.t.interval(0.95, count - 1, own.mean(), stats.sem(own))
        np.testing.assert_allclose(row["interval"], expected)
    (difference,) = found["differences"]
    expected = stats.t.interval(0.95, count - 1, (a - b).mean(), stats.sem(a - b))
    np.testing.assert_allclose(difference["interval"], expected)
    assert difference["clear"] == (stats.ttest_rel(a, b).pvalue < 0.05)


def test_a_winner_is_clearly_ahead_of_every_federated_method():
    best, behind, near = [0.5, 0.7, 0.9], [0.48, 0.681, 0.879], [0.6, 0.6, 0.8]
    assert ranked(a=best, b=behind, centralized=[1, 1, 1])["winner"] == "a"
    assert ranked(a=best, b=behind, c=near)["winner"] is None
    assert ranked(a=best, same=best)["winner"] is None
    assert ranked(a=[0.9], b=[0.1])["winner"] is None


def test_a_repeat_without_the_metric_is_left_out_for_all():
    found = ranked(a=[0.5, None, 0.7], b=[0.4, 0.9, 0.2])
    assert [row["values"] for row in found["methods"]] == [[0.5, 0.7], [0.4, 0.2]]


def test_names_stay_text_in_markdown_and_latex():
    assert markup.markdown("a|<b>*c*\n") == r"a\|\<b\>\*c\* "
    assert markup.latex(r"[5%] & \x_y") == r"{[}5\%{]} \& \textbackslash{}x\_y"


def test_the_lowest_error_wins():
    found = ranked("rmse", high=[5, 7, 9], low=[4, 6.1, 7.9])
    assert found["winner"] == "low" and found["differences"][0]["mean"] == pytest.approx(-1)
