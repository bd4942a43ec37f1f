"""A run's `summary.json`."""

import statistics
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.metrics import CLASSIFICATION, main_metric
from pipelines.evaluation.protocols import Evaluator
from pipelines.runs.checkpoint import Row, Snapshot
from pipelines.runs.run import Run
from tfx_artifacts.store import arrays, folders

_MAX_DETAILED_CLIENTS = 1000  # a client's intervals cost several times as much as its scores


def summarize(run: Run, evaluator: Evaluator) -> dict[str, Any]:
    """Evaluates the kept checkpoint under every protocol."""
    manifest, checkpoint = run.manifest, run.last_checkpoint()
    kept, detailed = run.kept_checkpoint(), evaluator.clients <= _MAX_DETAILED_CLIENTS
    spec, protocol = evaluator.parameter_spec, manifest["protocol"]
    snapshot, adaptation = evaluator.adapted(run, run.snapshot(kept, spec))
    if adaptation and not run.ledger() and run.best_round(checkpoint.history) is not None:
        # `export --best` can't reach the clients, so its adaptation is fitted here too.
        evaluator.adapted(run, run.snapshot(run.best_checkpoint(), spec))
    if manifest["options"]["adapt"] and (kind := evaluator.task.kind) != CLASSIFICATION:
        adaptation = {"chosen": "none", "reason": f"it corrects classes, and this task is {kind}"}
    by_protocol = {
        name: evaluator.score(name, snapshot, detailed) for name in evaluator.protocols()
    }
    initial = evaluator.score(protocol, run.snapshot(run.first_checkpoint(), spec))
    if not (initial and all(by_protocol.values())):
        raise InputError(
            "The sites with the clients to test on are missing. The rounds are saved: when those "
            f"sites are back, run `fedweave evaluate {run.path}`."
        )

    history, metric = checkpoint.history, manifest["options"]["metric"]
    main = main_metric(evaluator.task.kind)
    ledger = run.ledger()  # only now, since scoring is charged
    seconds = [row["seconds"] for row in history[1:]]
    return {
        "format": "fedweave.summary",
        "version": folders.VERSIONS["run"],
        "method": manifest["options"]["method"],
        "adapt": manifest["options"]["adapt"],
        "adaptation": adaptation,
        "rounds": checkpoint.round,
        "kept_round": kept.round,
        "protocol": protocol,
        "task": evaluator.task.kind,
        **{f"initial_{name}": initial[name] for name in (main, metric) if name in initial},
        f"{main}_by_protocol": {name: found[main] for name, found in by_protocol.items()},
        f"{main}_by_client": {},
        **{
            name: value
            for name, value in by_protocol[protocol].items()
            if name not in ("confusion", "prototypes", "calibration")
        },
        "metric": metric,
        "best_round": run.best_round(history),
        **totals(history),
        **_expert_load(history),
        **_plan(manifest.get("plan", {})),
        **({} if ledger else _faults(history)),
        "privacy": ledger.statement() if ledger else None,
        "peak_megabytes": checkpoint.peak_megabytes,
        "seconds_per_round": statistics.median(seconds) if seconds else 0.0,
        "weights_sha256": _weights_sha256(snapshot, private=bool(ledger)),
        "server_examples": manifest["server_examples"],
        "environment": manifest["environment"],
        "validation": evaluator.validate(snapshot, detailed),
        "protocols": by_protocol,
    }


def cost_of_reaching(history: list[Row], accuracy: float) -> dict[str, Any]:
    """Sums the costs up to the first round with that accuracy. `rounds` is None if none had it."""
    by_round = ("global_test_accuracy", "validation_accuracy")
    columns = [name for name in by_round if history[0].get(name) is not None]
    if not columns and any(name.startswith("validation_") for name in history[0]):
        raise InputError("This run's task has no accuracy. Leave out --target_accuracy.")
    if not columns:
        raise InputError(
            "This run has no accuracy by round. Train it again with --test_by_round, or on a "
            "dataset with --validation_clients 0."
        )
    scored = (row for row in history if (row.get(columns[0]) or -1) >= accuracy)
    rounds = next((row["round"] for row in scored), None)
    spent = {} if rounds is None else totals(history[: rounds + 1])
    return {"accuracy": accuracy, "column": columns[0], "rounds": rounds, **spent}


def totals(history: list[Row]) -> dict[str, Any]:
    names = ("bytes_down", "bytes_up", "local_steps", "seconds")
    return {name: sum(row.get(name) or 0 for row in history) for name in names}


def _faults(history: list[Row]) -> dict[str, int]:
    names = ("dropped_clients", "stragglers", "rejected_updates")
    return {name: sum(row.get(name) or 0 for row in history) for name in names}


def _plan(plan: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the plan's lists, which only the method needs."""
    return plan and {"plan": {k: v for k, v in plan.items() if not isinstance(v, list)}}


def _expert_load(history: list[Row]) -> dict[str, list[int]]:
    """Counts how often ordinary clients chose each expert in the second half of the run."""
    names = [name for name in history[-1] if name.startswith("load_")]
    late = history[len(history) // 2 :]
    return {"expert_load": [sum(row.get(n) or 0 for row in late) for n in names]} if names else {}


def _weights_sha256(snapshot: Snapshot, *, private: bool) -> str:
    """Hashes the server's model and, unless the run is private, every client's own state."""
    model, entries = snapshot.parameters.model, snapshot.client_states.entries
    own = {number: entry.sha256 for number, entry in entries.items()}
    return arrays.sha256({"model": model, "clients": own} if own and not private else model)
