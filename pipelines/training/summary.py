"""A run's `summary.json`."""

import statistics
from typing import Any

from pipelines.training.evaluator import AnyEvaluator
from pipelines.training.run import Run
from tfx_artifacts import arrays, folders


def summarize(run: Run, evaluator: AnyEvaluator) -> dict[str, Any]:
    """Evaluates the last checkpoint under every protocol, and writes the summary."""
    manifest, checkpoint = run.manifest, run.last_checkpoint()
    spec, protocol = evaluator.parameter_spec, manifest["protocol"]
    parameters = run.parameters(checkpoint, spec)
    by_protocol = {name: evaluator.score(name, parameters) for name in evaluator.protocols()}
    initial = evaluator.score(protocol, run.parameters(run.first_checkpoint(), spec))

    history, metric = checkpoint.history, manifest["options"]["metric"]
    column = f"validation_{metric}"
    validated = [row for row in history if row.get(column) is not None]
    seconds = [row["seconds"] for row in history[1:]]
    summary = {
        "format": "fedweave.summary",
        "version": folders.VERSIONS["run"],
        "method": manifest["options"]["method"],
        "adapt": manifest["options"]["adapt"],
        "rounds": checkpoint.round,
        "protocol": protocol,
        "initial_accuracy": initial["accuracy"],
        "accuracy_by_protocol": {name: found["accuracy"] for name, found in by_protocol.items()},
        "accuracy_by_client": {},
        **{
            name: value
            for name, value in by_protocol[protocol].items()
            if name not in ("confusion", "prototypes")
        },
        "metric": metric,
        "best_round": max(validated, key=lambda row: row[column])["round"] if validated else None,
        "bytes_down": sum(row["bytes_down"] for row in history),
        "bytes_up": sum(row["bytes_up"] for row in history),
        "seconds_per_round": statistics.median(seconds) if seconds else 0.0,
        "weights_sha256": arrays.sha256(parameters.model),
        "server_examples": manifest["server_examples"],
        "environment": manifest["environment"],
        "validation": evaluator.validate(parameters),
        "protocols": by_protocol,
    }
    run.write_summary(summary)
    return summary
