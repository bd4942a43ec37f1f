"""Judges an export by its clients' scores, and stores the verdict that `push` reads."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from keras_models.tasks.registry import METRICS
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.store import folders

FOLDER = "blessing"  # in the version that was judged
_MARKERS = {True: "BLESSED", False: "NOT_BLESSED"}  # as TFX's evaluator names them
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thresholds(Options):
    """The options of `bless` that say which scores pass."""

    floor: float | None = option(
        None,
        "The worst mean score that passes. By default the model must beat a constant guess.",
        least=0,
    )
    worst_floor: float | None = option(
        None,
        "The worst score that passes for the worst clients. By default it is the constant guess's.",
        least=0,
    )
    worst_share: float = option(0.1, "The share of clients that count as the worst.", least=0)
    tolerance: float = option(
        0.0,
        "How much worse the mean may be than the served model's. For an error such as rmse, it is "
        "a share of that model's error.",
        least=0,
    )
    worst_tolerance: float = option(
        0.05, "The same as --tolerance, for the worst clients.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_shares("worst_share", "tolerance", "worst_tolerance")

    def check_for(self, metric: str) -> None:
        """Refuses a floor such as 80 for a metric that is a share."""
        if METRICS[metric].unit == "%":
            self._require_shares("floor", "worst_floor")

    def _require_shares(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name) or 0) > 1:
                raise InputError(f"{name} is a share from 0 to 1, such as 0.8, not {value:g}.")


def judge(
    thresholds: Thresholds,
    candidate: Sequence[float],
    guess: Sequence[float],
    served: Sequence[float] | None,
    metric: str = "accuracy",
) -> list[dict[str, Any]]:
    """Checks the clients' scores under the candidate against a constant guess and the served model.

    The worst clients are found for each model separately.
    """
    sign, is_share = METRICS[metric].sign, METRICS[metric].unit == "%"

    def worst(scores: Sequence[float]) -> float:
        count = max(math.ceil(len(scores) * thresholds.worst_share - _ROUNDING), 1)
        return statistics.fmean(sorted(scores, reverse=sign < 0)[:count])

    def check(name: str, score: float, needed: float, beat: bool = False) -> dict[str, Any]:
        is_perfect, lead = score == (1 if sign > 0 else 0), sign * (score - needed)
        passed = lead >= (_ROUNDING if beat and not is_perfect else -_ROUNDING)
        needed = max(needed, 0.0) if is_share else needed
        return {"name": name, "score": score, "needed": needed, "passed": passed}

    def relaxed(score: float, tolerance: float) -> float:
        """An error has the data's unit, so its tolerance is relative."""
        return score - sign * tolerance * (1 if sign > 0 or is_share else score)

    mean, floor, worst_floor = statistics.fmean, thresholds.floor, thresholds.worst_floor
    worst_floor = worst(guess) if worst_floor is None else worst_floor
    checks = [
        check("floor", mean(candidate), mean(guess) if floor is None else floor, floor is None),
        check("worst_floor", worst(candidate), worst_floor),
    ]
    if served is not None:
        tolerance, worst_tolerance = thresholds.tolerance, thresholds.worst_tolerance
        checks += [
            check("served", mean(candidate), relaxed(mean(served), tolerance)),
            check("worst_served", worst(candidate), relaxed(worst(served), worst_tolerance)),
        ]
    return checks


def without_figures(verdict: dict[str, Any]) -> dict[str, Any]:
    """Returns what may be stored with a private export: which checks passed, but no exact score
    and nothing about the dataset."""
    checks = [{**check, "score": None, "needed": None} for check in verdict["checks"]]
    return {**verdict, "checks": checks, "dataset_fingerprint": None, "clients": None}


def write(export: Export, verdict: dict[str, Any]) -> None:
    """Replaces an earlier verdict. The marker file is removed first and written last, so that a
    crash blesses nothing."""
    folder = export.path / FOLDER
    with folders.locked(export.path, wait=True):
        for marker in _MARKERS.values():
            (folder / marker).unlink(missing_ok=True)
        folders.write_manifest(folder, "blessing", verdict)
        (folder / _MARKERS[verdict["blessed"]]).touch()


def read(export: Export) -> dict[str, Any] | None:
    """Returns the last verdict, if there is one."""
    folder = export.path / FOLDER
    if not any((folder / marker).exists() for marker in _MARKERS.values()):
        return None
    return folders.read_manifest(folder, "blessing")


def failures(verdict: dict[str, Any]) -> str:
    """Lists the names of the checks that failed."""
    return ", ".join(check["name"] for check in verdict["checks"] if not check["passed"])
