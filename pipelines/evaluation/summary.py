"""Puts together a run's `summary.json`."""

import shlex
import statistics
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.base.options import option_value
from keras_models.tasks.registry import averaging_of, main_metric
from pipelines.data.dataset import Dataset
from pipelines.evaluation.kinds import describe_kinds
from pipelines.evaluation.protocols import Evaluator
from pipelines.evaluation.samples import save_sample
from pipelines.runs.checkpoint import Row, Snapshot
from pipelines.runs.run import Run
from tfx_artifacts.store import arrays, folders

_MAX_DETAILED_CLIENTS = 1000  # a client's intervals cost several times as much as its scores
_FAULTS = ("dropped_clients", "stragglers", "rejected_updates")


def summarize(run: Run, evaluator: Evaluator) -> dict[str, Any]:
    """Evaluates the kept checkpoint under every protocol."""
    manifest, checkpoint = run.manifest, run.last_checkpoint()
    kept, task = run.kept_checkpoint(), evaluator.task
    detailed = allows_detail(evaluator.server.dataset)
    spec, protocol = evaluator.parameter_spec, manifest["protocol"]
    snapshot, adaptation = evaluator.adapted(run, run.snapshot(kept, spec))
    if adaptation and not run.ledger() and run.best_round(checkpoint.history) is not None:
        # `export --best` can't reach the clients, so its adaptation is fitted here too.
        evaluator.adapted(run, run.snapshot(run.best_checkpoint(), spec))
    if manifest["options"]["adapt"] and not task.has_classes:
        reason = f"it corrects classes, and this task is {task.kind}"
        adaptation = {"chosen": "none", "reason": reason}
    elif manifest["predictor"].get("adaptation") is True and not (adaptation or run.ledger()):
        adaptation = {"chosen": "none", "reason": "no site could give the statistics for it"}
    by_protocol = {
        name: evaluator.score(name, snapshot, detailed) for name in evaluator.protocols()
    }
    save_sample(run, evaluator, snapshot)
    initial = evaluator.score(protocol, run.snapshot(run.checkpoint(0), spec))

    history, metric = checkpoint.history, manifest["options"]["metric"]
    main = main_metric(task.kind)
    ledger = run.ledger()  # only now, since scoring is charged
    seconds = [row["seconds"] for row in history[1:]]
    # Only the method needs the plan's lists.
    plan = {key: value for key, value in manifest["plan"].items() if not isinstance(value, list)}
    return {
        **folders.versioned("summary", {}),
        "method": manifest["options"]["method"],
        "adapt": manifest["options"]["adapt"],
        "adaptation": adaptation,
        "choice": manifest["choice"] and {**manifest["choice"], "flags": _flags(manifest)},
        "rounds": checkpoint.round,
        "kept_round": kept.round,
        "protocol": protocol,
        "task": task.kind,
        **{f"initial_{name}": initial[name] for name in (main, metric) if name in initial},
        f"{main}_by_protocol": {name: scores[main] for name, scores in by_protocol.items()},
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
        "kinds": _kinds(run, evaluator, by_protocol),
        **({"plan": plan} if manifest["plan"] else {}),
        **({} if ledger else _sums(history, _FAULTS)),
        "privacy": ledger.statement() if ledger else None,
        "peak_megabytes": checkpoint.peak_megabytes,
        "seconds_per_round": statistics.median(seconds) if seconds else 0.0,
        "weights_sha256": _weights_sha256(snapshot, private=bool(ledger)),
        "server_examples": manifest["server_examples"],
        "left_out": manifest["left_out"],
        "averaging": {name: averaging_of(name) for name in by_protocol},
        "environment": manifest["environment"],
        "validation": evaluator.validate(snapshot, detailed),
        "protocols": by_protocol,
    }


def _flags(manifest: dict[str, Any]) -> str:
    """Returns the flags that train a chosen run again, as it is now. It may have been resumed."""
    choice, words = manifest["choice"], []
    for name in dict.fromkeys(["method", *choice["given"], *choice["settings"], "rounds"]):
        if isinstance(value := manifest["options"][name], bool):
            words += [f"--{name}"] if value else ["--set", f"{name}=false"]
        else:
            words += [f"--{name}", option_value(value)]
    return shlex.join(words)


def _kinds(run: Run, evaluator: Evaluator, by_protocol: dict[str, Any]) -> list[Any] | None:
    if evaluator.predictor.experts < 2 or run.ledger():
        return None
    is_hidden = evaluator.server.dataset.sites or run.manifest["options"]["secure_sum"]
    return describe_kinds(evaluator, by_protocol, may_ask=not is_hidden)


def allows_detail(dataset: Dataset) -> bool:
    return len(dataset.clients) <= _MAX_DETAILED_CLIENTS


def require_tested(summary: dict[str, Any], missing: Collection[str], run: Path | None) -> None:
    """Raises if a protocol has no figures and the `missing` sites could have given some."""
    for coverage in (scores.get("coverage") for scores in summary["protocols"].values()):
        if not coverage or coverage["scored"]:
            continue
        if any(party.partition("/")[0] in missing for party in coverage["left_out"]):
            raise InputError(
                "The sites with the clients to test on are missing. The rounds are saved: when "
                f"those sites are back, run `fedweave evaluate {run}`."
            )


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
    return _sums(history, ("bytes_down", "bytes_up", "local_steps", "seconds"))


def _sums(history: list[Row], columns: Iterable[str]) -> dict[str, Any]:
    return {column: sum(row.get(column) or 0 for row in history) for column in columns}


def _expert_load(history: list[Row]) -> dict[str, list[int]]:
    """Counts how often ordinary clients chose each expert in the second half of the run."""
    names = [name for name in history[-1] if name.startswith("load_")]
    late = history[len(history) // 2 :]
    return {"expert_load": [*_sums(late, names).values()]} if names else {}


def _weights_sha256(snapshot: Snapshot, *, private: bool) -> str:
    """Hashes the server's model and, unless the run is private, every client's own state."""
    model, entries = snapshot.parameters.model, snapshot.client_states.entries
    states = {number: entry.sha256 for number, entry in entries.items()}
    return arrays.sha256({"model": model, "clients": states} if states and not private else model)
