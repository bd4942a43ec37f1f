import pytest

from tfx_artifacts.release.blessing import Thresholds, judge

EVEN, UNEVEN, GUESS = [0.8] * 10, [0.9] * 9 + [0.3], [0.5] * 9 + [0.1]


@pytest.mark.parametrize(
    ("thresholds", "candidate", "served", "failed"),
    [
        ({}, EVEN, None, []),
        ({}, EVEN, EVEN, []),
        ({}, GUESS, None, ["floor"]),
        ({"floor": 0.8}, EVEN, None, []),
        ({"floor": 0.81}, EVEN, None, ["floor"]),
        ({}, [0.9] * 9 + [0.0], None, ["worst_floor"]),
        ({"worst_floor": 0.5}, UNEVEN, None, ["worst_floor"]),
        ({"worst_floor": 0.5, "worst_share": 0.2}, UNEVEN, None, []),
        ({}, UNEVEN, EVEN, ["worst_served"]),
        ({}, EVEN, UNEVEN, ["served"]),
        ({"tolerance": 0.04}, EVEN, UNEVEN, []),
    ],
)
def test_each_check_fails_for_its_own_reason(thresholds, candidate, served, failed):
    checks = judge(Thresholds(**thresholds), candidate, GUESS, served)
    assert [check["name"] for check in checks if not check["passed"]] == failed


def test_a_perfect_model_passes_where_guessing_is_perfect_too():
    assert all(check["passed"] for check in judge(Thresholds(), [1.0], [1.0], None))


@pytest.mark.parametrize(("tolerance", "failed"), [(0.09, ["served"]), (0.11, [])])
def test_an_error_must_be_low_and_its_tolerance_is_relative(tolerance, failed):
    thresholds = Thresholds(tolerance=tolerance, worst_tolerance=0.2)
    checks = judge(thresholds, [110, 110], [200, 300], [100, 100], "rmse")
    assert [check["name"] for check in checks if not check["passed"]] == failed
