"""`bless` scores an export on validation clients, as a server would run it, and judges it."""

import importlib.util
import logging
import math
import uuid
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from keras_models.predictors.scoring import score_client
from keras_models.tasks.registry import METRICS, main_metric, task_kind
from pipelines.clients.local_export import MISSING_CELLS, LocalExport
from pipelines.data.dataset import ROLES, Dataset
from pipelines.data.readers.source import canonical
from pipelines.deployment.release import Store, record_blessing, source_of_export
from pipelines.loading.server_data import trivial_counts
from pipelines.reports.text.commands import kind_of_feature
from pipelines.runs.provenance import with_other_splits
from pipelines.sites.kits import Kit
from pipelines.sites.paths import open_dataset
from pipelines.sites.withdrawal import withdrawn_from
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.release import blessing, pushing
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")


class _Scored(NamedTuple):
    means: list[float]  # of the trivial predictor, and then of each export
    clients: int  # how many they are the means of


def bless(
    model: str | PathLike[str],
    data: str | PathLike[str],
    *,
    against: str | PathLike[str] | None = None,
    metric: str | None = None,
    metadata: Store = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores an export on validation clients, judges it, and writes the verdict into the export.

    Args:
        model: One version of an export, or the folder above it for its latest version.
        data: A folder that `partition` wrote, a coordinator's kit, or a site's state.
        against: The folder that is served. The export must not be worse than the model there.
        metric: The metric to judge by. By default it is the run's.
        metadata: The ML Metadata store that records the verdict. By default it is the export's.
        **options: The thresholds among the flags of `fedweave bless`, such as `floor=0.8`.

    Returns:
        The verdict. It has `blessed`, the `checks`, the export's `path`, and `score_by_client`.
        At real sites it also lists those that are `left_out`.
    """
    (thresholds,) = parse_options(options, blessing.Thresholds)
    export = Export(Path(model))
    served = pushing.served_in(Path(against)) if against else None
    if metric:
        check_choice("metric", metric, METRICS)
    dataset = _open_for(export, Path(data))
    if served and (gone := withdrawn_from(source_of_export(served))):
        _log.warning(
            "%s has learnt from %s, now revoked. To replace it even by a weaker model, leave out "
            "--against.",
            *(served.path, ", ".join(gone)),
        )
    numbers, share = _validation_rows(dataset, export)
    metric = dataset.task.export_metric(metric, export.manifest["metric"])
    thresholds.check_for(metric)

    exports = [export, served] if served else [export]
    results = _evaluate(dataset, exports, numbers, share)
    scores = _scores_by_client(
        dataset, [dataset.clients[n]["id"] for n in numbers], results, metric
    )
    by_client = [scored.means for scored in scores.values() for _ in range(scored.clients)]
    guess, candidate, *rival = zip(*by_client, strict=True)
    checks = blessing.judge(thresholds, candidate, guess, rival[0] if rival else None, metric)
    replaced = {"version": served and served.path.name, "export_sha256": served and served.digest}
    verdict = {
        "id": uuid.uuid4().hex,
        "blessed": all(check["passed"] for check in checks),
        "export_sha256": export.digest,
        "dataset_fingerprint": dataset.manifest["fingerprint"],
        "share": share,
        "clients": len(by_client),
        "metric": metric,
        "thresholds": vars(thresholds),
        "against": replaced if against else None,
        "checks": checks,
    }
    stored = verdict
    if any(judged.manifest["privacy"] for judged in exports):
        _log.warning(
            "These scores are exact, and ε does not cover them. Only the outcome is saved."
        )
        stored = blessing.without_figures(verdict)
    record_blessing(export, stored, dataset.path, metadata)
    blessing.write(export, stored)
    return {
        **verdict,
        "path": str(export.path),
        "score_by_client": {name: scored.means[1] for name, scored in scores.items()},
        **_at_sites(dataset, results[0], scores),
    }


def _open_for(export: Export, data: Path) -> Dataset:
    """Opens the dataset to judge on. Of a kit's sites, it asks those that trained the model."""
    if folders.kind_of(data) != "kit":
        return open_dataset(data, {})
    from pipelines.deployment.export_scores import require_rebuildable  # which imports TFF

    require_rebuildable(export)
    sites = set(export.manifest["sites"] or ()) & set(Kit(data, of_site=False).sites())
    return open_dataset(data, export.read_rebuild()["options"] | {"sites": sorted(sites)})


def _evaluate(
    dataset: Dataset, exports: list[Export], clients: list[int], share: str
) -> list[dict[str, Any]]:
    """Returns the result of the federated evaluation for each export."""
    matched = [(e, matched_inputs(e, dataset, served=e is not exports[0])) for e in exports]
    for export in (export for export in exports if _may_have_seen(export, dataset)):
        _log.warning("%s comes from another dataset, and may have seen these rows.", export.path)
    if dataset.sites or importlib.util.find_spec("tensorflow_federated"):
        from pipelines.deployment.export_scores import score_exports

        return score_exports(dataset, matched, clients, share)
    return [{"scores": _score_without_tff(dataset, *match, clients, share)} for match in matched]


def _scores_by_client(
    dataset: Dataset, ids: list[str], results: list[dict[str, Any]], metric: str
) -> dict[str, _Scored]:
    """Returns the scores of each client that has the metric, or of each group at real sites."""
    guesses = _terms(ids, results[-1], "trivial", metric)
    by_export = [_terms(ids, result, "model", metric) for result in results]
    scores = {}
    for name, (guess, clients) in guesses.items():
        terms = [of_export.get(name, (math.nan, 1)) for of_export in by_export]
        means = [total / count for total, count in [(guess, clients), *terms]]
        scores[name] = _Scored(means, round(clients))
    main = main_metric(dataset.task.kind)
    if not scores and dataset.sites:
        raise InputError(
            f"No site may give its {metric}: fewer than five people stand behind it, or no other "
            "site hides it. Start the sites with a higher --validation_share, and train again"
            + ("." if metric == main else f", or pass --metric {main}.")
        )
    if not scores:
        lacks = "both classes" if metric == "auc" else f"the rows for {metric}"
        raise InputError(
            f"No validation client of {dataset.path} has {lacks}. Pass --metric {main}."
        )
    if not all(math.isfinite(score) for scored in scores.values() for score in scored.means):
        raise InputError(f"A model predicts NaN or infinity on the rows of {dataset.path}.")
    return scores


def _terms(ids: list[str], result: dict[str, Any], who: str, metric: str) -> dict[str, Any]:
    """Returns, by name, a sum of clients' scores and the number of those, unless that is zero.

    The sites that show no scores of their own count as one group: the total less all the others.
    """
    answers = {id: answer for id, answer in zip(ids, result["scores"], strict=True) if answer}
    if "coverage" not in result:
        scores = {id: float(answer[who][metric]) for id, answer in answers.items()}
        return {id: (score, 1) for id, score in scores.items() if not math.isnan(score)}
    terms = {id: answer["means"][who][metric] for id, answer in answers.items()}
    if unshown := result["coverage"]["unshown"]:
        total = result["sums"]["means"][who][metric]
        terms[" + ".join(unshown)] = total - sum(terms.values())
    return {name: term.tolist() for name, term in terms.items() if round(term[1])}


def _at_sites(
    dataset: Dataset, result: dict[str, Any], scores: dict[str, _Scored]
) -> dict[str, Any]:
    """Says which sites the scores leave out, and at how many the guess's score is an estimate."""
    if not (coverage := result.get("coverage")):
        return {}
    judged = {*scores, *(coverage["unshown"] if " + ".join(coverage["unshown"]) in scores else ())}
    partial = len(judged & {*coverage["partial"]}) + coverage["unnamed_partial"]
    return {
        "left_out": [id for id in coverage["scored"] + coverage["left_out"] if id not in judged],
        "estimated_guesses": partial if dataset.task.by_output else 0,
    }


def _score_without_tff(
    dataset: Dataset, export: Export, sources: dict[str, str], clients: list[int], share: str
) -> list[Any]:
    """Runs the evaluation's client step directly, on a machine that only deploys."""
    model = LocalExport(export, dataset, sources)
    counts, rows = trivial_counts(dataset, model.encoder), (model.rows(n, share) for n in clients)
    return [score_client(model, counts, model.parameter_spec, part)["scores"] for part in rows]


def _validation_rows(dataset: Dataset, export: Export) -> tuple[list[int], str]:
    """Returns the clients to judge on, and which share of their rows."""
    if (client := export.manifest["client"]) is not None:
        if dataset.sites:
            raise InputError("A client's own model is judged at its site. Pass that site's STATE.")
        return _own_rows(dataset, client)
    if held_out := dataset.numbers("validation"):
        return held_out, "main"
    if sharing := [*dataset.ids(("anchor", "train"), "validation").values()]:
        return sharing, "validation"
    raise InputError(f"{dataset.path} has no validation rows. Partition with --validation_clients.")


def _own_rows(dataset: Dataset, client: str) -> tuple[list[int], str]:
    if (number := dataset.ids(ROLES, "validation").get(client)) is not None:
        return [number], "validation"
    if (number := dataset.ids(ROLES, "test").get(client)) is not None:
        _log.warning(
            "This client has no validation share, so it is judged on its test share. "
            "Partition with --validation_clients 0 to give it one."
        )
        return [number], "test"
    raise InputError(
        f"This is the model of the client {client!r}, which has no validation or test share in "
        f"{dataset.path}. Partition rows of its own that it did not train on, with --client_column."
    )


def _may_have_seen(export: Export, dataset: Dataset) -> bool:
    if export.manifest["dataset_fingerprint"] in (None, dataset.manifest["fingerprint"]):
        return False
    if dataset.sites and export.manifest["sites"]:  # a site's rows keep their share as it grows
        return bool(with_other_splits(export.manifest, dataset.manifest["splits"]))
    return True


def matched_inputs(export: Export, dataset: Dataset, *, served: bool) -> dict[str, str]:
    """Checks that the export fits the dataset, and maps its inputs to the dataset's. Only a served
    model may have an input that the dataset lacks."""
    manifest, kind = export.manifest, dataset.task.kind
    advice = "Leave out --against." if served else "Pass data like that which it was trained on."
    if task_kind(manifest) != kind:
        raise InputError(
            f"{export.path} is for {task_kind(manifest)}, and {dataset.path} for {kind}. {advice}"
        )
    if reason := dataset.task.missing_outputs(manifest["classes"]):
        raise InputError(f"{export.path} {reason}. {advice}")
    offered, sources = {canonical(feature["column"]): feature for feature in dataset.features}, {}
    for feature in manifest["features"]:
        column, source = feature["column"], offered.get(canonical(feature["column"]))
        if source and kind_of_feature(source) == kind_of_feature(feature):
            sources[feature["input"]] = source["input"]
        elif not source and served and feature["type"] in MISSING_CELLS:
            _log.warning(
                "%s takes %r, which the data lacks. It is left empty.", export.path, column
            )
        else:
            kind = kind_of_feature(feature)
            raise InputError(
                f"{export.path} takes {column!r} ({kind}), which {dataset.path} lacks. {advice}"
            )
    return sources
