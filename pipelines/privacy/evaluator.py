"""What a private run may score: the server's rows exactly, and clients' rows only with noise."""

import functools
from pathlib import Path
from typing import Any

from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from keras_models.tasks.metrics import main_metric
from pipelines.evaluation.adaptation import AdaptedSnapshot, adapted_snapshot
from pipelines.evaluation.protocols import Evaluator, SharedEvaluator
from pipelines.evaluation.scores import Scores
from pipelines.loading.server_data import ServerData
from pipelines.privacy.adaptation import fit_privately
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.ledger import Ledger
from pipelines.runs.run import Run
from tfx_artifacts.store import arrays


class PrivateEvaluator(Evaluator):
    def __init__(self, server: ServerData, exact: Evaluator, run: Path) -> None:
        """The `run`, which is charged for scores, need not exist yet."""
        super().__init__(server)
        self._exact, self._run = exact, run
        self.parameter_spec, self.task = exact.parameter_spec, exact.task
        # A personal model reveals something of its client, whichever rows it is scored on.
        self._shared = exact if isinstance(exact, SharedEvaluator) else None
        parts: list[Any] = server.parts("validation") if self._shared else []
        self.validation_rows = dict(enumerate(parts))

    def adapted(self, run: Run, snapshot: Snapshot) -> AdaptedSnapshot:
        if not (shared := self._shared) or not isinstance(shared.predictor, Adapted):
            return snapshot, None

        def score_clients(parameters: Parameters) -> list[float]:
            found = shared.on_training_rows(snapshot._replace(parameters=parameters))
            return [*found["accuracy_by_client"].values()]

        ledger = Ledger(run.path, run.manifest["options"])
        fit = functools.partial(
            fit_privately, shared.predictor, self._server, ledger, score_clients
        )
        return adapted_snapshot(run, snapshot, shared.predictor, fit)

    def protocols(self) -> list[str]:
        has_split = self._shared and self._dataset.pools["global_test"]["parts"]
        return ["global_test", "own_test"] if has_split else ["own_test"]

    def score(self, protocol: str, snapshot: Snapshot, detailed: bool = False) -> Scores:
        if protocol == "global_test":
            return self._exact.score(protocol, snapshot)

        metric, limit = main_metric(self.task.kind), self.task.score_limit

        def each() -> list[float]:
            """The noise hides figures from 0 to 1, so each client's is clipped and scaled."""
            found = self._exact.score(protocol, snapshot)[f"{metric}_by_client"].values()
            return [min(score / limit, 1.0) for score in found if score is not None]

        ledger = Ledger(self._run, Run(self._run).manifest["options"])
        noisy = ledger.score(arrays.sha256(snapshot.parameters.model), each)
        return {metric: limit * noisy, **({"limit": limit} if limit != 1 else {})}

    def validate(self, snapshot: Snapshot, detailed: bool = False) -> Scores | None:
        if not self._shared or not self.validation_rows:
            return None
        return self._shared.at_server(snapshot.parameters, [*self.validation_rows.values()])
