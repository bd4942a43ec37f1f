"""`evaluate`: scores a run again, or scores an export on a dataset or at real sites."""

import functools
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError, first_few
from keras_models.base.options import parse_options
from keras_models.tasks.registry import main_metric, stored_task
from pipelines import federated
from pipelines.data.dataset import SHARE, SHARES, Examples
from pipelines.deployment.bless import matched_inputs
from pipelines.deployment.export_scores import AtClients, Rebuilt, run_locally
from pipelines.deployment.release import source_of_export
from pipelines.evaluation.protocols import Evaluator
from pipelines.evaluation.summary import allows_detail
from pipelines.options.training import EvaluateOptions
from pipelines.runs.carried import CarriedDataset, places_in
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.provenance import with_other_splits
from pipelines.sites.kits import Kit
from pipelines.sites.paths import open_dataset
from pipelines.training.driver import NO_STATES
from pipelines.training.federation import Federation
from tff_algos import runtime
from tfx_artifacts.export import saved_model
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.store import folders

Scores = dict[str, Any]
_ROWS = {"unseen_clients": "all", "own_test": "test"}  # of each client, by protocol
_COUNTED_ROWS = 10**6  # turns the population's label mix into the counts that a guess takes


def evaluate(
    run: str | PathLike[str], data: str | PathLike[str] | None = None, **options: Any
) -> dict[str, Any]:
    """Scores a run on its own dataset again, or scores an export on `data`.

    Args:
        run: A run's folder, whose `summary.json` is rewritten. With `data`, an export's folder.
        data: A dataset, a coordinator's kit, or a site's state. A site that never trained the
            export is scored on all its rows.
        **options: The flags of `fedweave evaluate`, such as `sites="east"` or `diagnostics=True`.

    Returns:
        The run's summary. For an export, the scores of each of the `clients` and `protocols`.
    """
    (settings,) = parse_options(options, EvaluateOptions)
    path = Path(run)
    if settings.sites and not (data and folders.kind_of(Path(data)) == "kit"):
        raise InputError("--sites is for an export at real sites: `fedweave evaluate MODEL KIT`.")
    if data is None:
        if saved_model.is_export(path) or saved_model.versions(path):
            raise InputError(f"{path} is an export. Also name a dataset or a kit to score it on.")
        return federated.evaluate_run(path, settings)
    if folders.kind_of(path) == "run":
        raise InputError(f"A run is scored on its own data. For {data}, export {path} first.")
    for flag in (flag for flag in ("target_accuracy", "diagnostics", "exact") if options.get(flag)):
        raise InputError(f"--{flag} is for a run, and {path} is an export. Leave it out.")
    if settings.runtime != "local":
        raise InputError("An export is scored in this process, or at sites. Leave out --runtime.")
    score = _at_sites if folders.kind_of(Path(data)) == "kit" else _on_dataset
    return score(Export(path), Path(data), settings)


def _at_sites(export: Export, kit: Path, settings: EvaluateOptions) -> Scores:
    from pipelines.sites.validation import sites_to_score  # it needs the extra `sites`

    rebuilt, trained, notes = Rebuilt(export), source_of_export(export).sites, []
    if trained is None:
        trained = Kit(kit, of_site=False).members
        notes.append("It is not known which sites trained this model, so all count as such.")
    mix = rebuilt.parameters.fixed.get("label_mix", np.zeros(len(export.manifest["classes"])))
    counts = np.round(np.float64(mix) * _COUNTED_ROWS).astype(int).tolist()
    model = {**export.manifest, "features": rebuilt.recipe["features"], "label_counts": counts}
    options = rebuilt.options | {"min_sites": settings.min_sites}
    sites = sites_to_score(kit, model, options, settings.sites, trained)
    with sites.connected(settings):
        sources = {feature["input"]: feature["input"] for feature in model["features"]}
        result = _scored(export, rebuilt.at_sites(sites, sources))
        missing = sites.missing()
    manifest = sites.dataset.manifest
    tested = {site: manifest["splits"][site] for site in sites.dataset.training_sites}
    notes += _may_have_trained(with_other_splits(export.manifest, tested))
    return result | {
        "left_out": manifest["left_out"],
        "notes": [*notes, *manifest["notes"]],
        "sites": {"names": [*sites.dataset.sites], "trained": trained, "missing": missing},
    }


def _may_have_trained(sites: list[str]) -> list[str]:
    return [
        f"The model may have trained on the test rows of {site}, whose scores would then be too "
        "high: the site had other flags then, or an earlier release."
        for site in sites
    ]


def _on_dataset(export: Export, data: Path, settings: EvaluateOptions) -> Scores:
    stored, manifest, notes = open_dataset(data, {}), export.manifest, []
    if stored.sites:
        raise InputError(f"{data} has no rows: they are at the sites. Pass the coordinator's kit.")
    sources = matched_inputs(export, stored, served=False)
    site = folders.kind_of(data) == "site" and folders.read_manifest(data, "site")["site"]
    is_new = bool(site) and manifest["sites"] is not None and site not in manifest["sites"]
    is_its_own = manifest["dataset_fingerprint"] in (None, stored.manifest["fingerprint"])
    if site and manifest["sites"]:
        notes += _may_have_trained(with_other_splits(manifest, {site: stored.split_id}))
    elif not (is_its_own or is_new):
        notes.append("The export comes from another dataset, and may have seen these rows.")
    task = stored.manifest["task"]
    if stored.task.has_classes:  # curves need the classes in the export's order
        places = zip(stored.classes, places_in(manifest["classes"], stored.classes), strict=True)
        if lacking := [name for name, place in places if place < 0]:
            notes.append(f"The model lacks {first_few(lacking)}, so those rows count as wrong.")
        task = manifest["task"] | {"names": [*manifest["classes"], *lacking]}
    view = (_AllRows if is_new else CarriedDataset)(
        stored, {"features": stored.features, "task": task}
    )
    with Federation(view).connected(settings):
        result = _scored(export, run_locally(export, view, sources))
    return result | {"left_out": stored.manifest["left_out"], "notes": notes}


class _AllRows(CarriedDataset):
    """A dataset in which every client is unseen, with all its rows."""

    @functools.cached_property
    def clients(self) -> list[dict[str, Any]]:
        def merged(counts: dict[str, int]) -> dict[str, int]:
            return dict.fromkeys(SHARES, 0) | {"main": sum(counts.values())}

        return [
            client
            | {"role": "unseen", **{key: merged(client[key]) for key in ("shares", "people")}}
            for client in self.stored.clients
        ]

    def label_counts(self) -> np.ndarray:
        return CarriedDataset(self.stored, self.carried).label_counts()

    def _examples(self, table: pa.Table, share: str) -> Examples:
        main = pa.array(np.zeros(len(table), np.int8))
        return super()._examples(table.drop_columns(SHARE).append_column(SHARE, main), share)


def _scored(export: Export, model: AtClients) -> Scores:
    """Scores the unseen clients on all their rows, and the others on their test shares."""
    dataset, manifest = model.server.dataset, export.manifest
    evaluator = Evaluator(model.server, model.predictor)
    snapshot, protocols = Snapshot(model.parameters, NO_STATES), {}
    asked = {
        "unseen_clients": evaluator.rows_of(dataset.numbers("unseen")),
        "own_test": evaluator.rows_of(dataset.numbers("anchor", "train"), "test"),
    }
    if (client := manifest["client"]) is not None:
        own = {
            n: rows for n, rows in asked["own_test"].items() if dataset.clients[n]["id"] == client
        }
        asked = {"own_test": own}
    if not any(asked.values()):
        whose = "no unseen client and no test share" if client is None else f"none for {client!r}"
        raise InputError(f"{dataset.path} has no rows to score {export.path} on: {whose}.")
    lacks_a_class = dataset.task.has_classes and len(dataset.classes) > len(manifest["classes"])
    detailed = allows_detail(dataset) and not lacks_a_class
    with runtime.serving(model.store, None):
        for name, rows in ((name, rows) for name, rows in asked.items() if rows):
            protocols[name] = evaluator.by_client(snapshot, rows, detailed)
            protocols[name]["pooled"] = evaluator.pooled(snapshot, rows, detailed)
    kind, (protocol, scores) = stored_task(manifest).kind, next(iter(protocols.items()))
    return {
        "format": "fedweave.evaluation",
        "path": str(export.path),
        "model_id": manifest["model_id"],
        "task": kind,
        "metric": manifest["metric"] if manifest["metric"] in scores else main_metric(kind),
        "is_private": bool(manifest["privacy"]),
        "protocol": protocol,
        **{name: scores[name] for name in dataset.task.metrics if name in scores},
        "clients": {
            id: figures | {"rows": _ROWS[name]}
            for name, scores in protocols.items()
            for id, figures in scores["clients"].items()
        },
        "protocols": protocols,
    }
