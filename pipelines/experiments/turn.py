"""The work of one variant in one repeat of a comparison, which any process can do."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from pipelines.data.dataset import Dataset
from pipelines.experiments import sweep
from pipelines.experiments.results import Summary
from pipelines.experiments.variants import Settings, Variant
from pipelines.training.config import option_names, parse_training_options


class Done(NamedTuple):
    outcome: dict[str, Any]  # the `runs`, and any `trials` and `chosen` settings; or a `failure`
    summaries: list[Summary]  # one for each seed


@dataclasses.dataclass(frozen=True)
class Turn:
    """Tunes a variant unless its settings are `chosen`, and then trains it with each seed."""

    variant: Variant
    folder: Path
    dataset: Dataset
    seeds: range
    first_seed: int  # of the study
    metric: str
    trial_rounds: int | None
    chosen: Settings | None
    title: str  # this and `repeat` are for the log
    repeat: str

    def __call__(self) -> Done:
        summaries = []
        with sweep.catching_failure() as outcome:
            variant, heading = self.variant, f"{self.title}, {self.repeat}"
            own_seed = parse_training_options(variant.options)[1].seed  # it may set one
            if self.chosen is not None:
                outcome["chosen"] = self.chosen
            elif any(variant.grid):
                outcome["trials"] = self._trials(own_seed)
                outcome["chosen"] = sweep.best_of(outcome["trials"], self.metric)["settings"]
            for seed in self.seeds:
                shifted = {"seed": seed + own_seed - self.first_seed}
                options = variant.options | outcome.get("chosen", {}) | shifted
                summaries.append(sweep.tested(self.folder, self.dataset, options, heading))
            outcome["runs"] = [summary["run"] for summary in summaries]
        return Done(outcome, summaries)

    def _trials(self, seed: int) -> list[sweep.Trial]:
        options = {**self.variant.options, "seed": seed}
        if self.trial_rounds and self.trial_rounds < int(options["rounds"]):
            options["rounds"] = self.trial_rounds
            if "trial_rounds" in option_names(options["method"]):
                options["trial_rounds"] = 0  # a short trial runs no trial of its own
        grid, title, fit_adapt = self.variant.grid, f"{self.title}, setting", not self.trial_rounds
        return sweep.try_each(self.folder, self.dataset, options, grid, title, fit_adapt=fit_adapt)
