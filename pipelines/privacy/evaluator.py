"""What a private run may score: the server's rows exactly, and clients' rows only with noise."""

from pathlib import Path
from typing import Any

from pipelines.evaluation.protocols import Evaluator, SharedEvaluator
from pipelines.evaluation.scores import Scores
from pipelines.loading.server_data import ServerData
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.ledger import Ledger
from pipelines.runs.run import Run
from tfx_artifacts.store import arrays


class PrivateEvaluator(Evaluator):
    def __init__(self, server: ServerData, exact: Evaluator, run: Path) -> None:
        """The `run`, which is charged for scores, need not exist yet."""
        super().__init__(server)
        self._exact, self._run = exact, run
        self.parameter_spec = exact.parameter_spec
        # A personal model tells of its client, whoever's rows it is scored on.
        self._shared = exact if isinstance(exact, SharedEvaluator) else None
        parts: list[Any] = server.parts("validation") if self._shared else []
        self.validation_rows = dict(enumerate(parts))

    def protocols(self) -> list[str]:
        has_split = self._shared and self._dataset.pools["global_test"]["parts"]
        return ["global_test", "own_test"] if has_split else ["own_test"]

    def score(self, protocol: str, snapshot: Snapshot) -> Scores:
        if protocol == "global_test":
            return self._exact.score(protocol, snapshot)

        def each() -> list[float]:
            return [*self._exact.score(protocol, snapshot)["accuracy_by_client"].values()]

        ledger = Ledger(self._run, Run(self._run).manifest["options"])
        return {"accuracy": ledger.score(arrays.sha256(snapshot.parameters.model), each)}

    def validate(self, snapshot: Snapshot) -> Scores | None:
        if not self._shared or not self.validation_rows:
            return None
        return self._shared.pooled(snapshot.parameters, [*self.validation_rows.values()])
