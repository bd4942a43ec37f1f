"""The `push`, `rollback` and `lineage` commands, and what the other stages record for lineage.

None of them loads TensorFlow.
"""

import contextlib
import logging
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.registry import main_metric
from pipelines.data.dataset import Dataset
from pipelines.runs import provenance
from pipelines.runs.run import Run
from pipelines.sites import register
from pipelines.sites.kits import Kit
from pipelines.sites.withdrawal import withdrawn_from
from tfx_artifacts.export.saved_model import LINEAGE, Export
from tfx_artifacts.release import blessing, pushing
from tfx_artifacts.release.lineage import Artifact, Lineage, is_installed, open_lineage
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")
Store = str | PathLike[str] | None


def push(model: str | PathLike[str], to: str | PathLike[str], *, metadata: Store = None) -> Path:
    """Copies a blessed export into the folder that is served, as its next version.

    Args:
        model: A folder that `export` wrote, or one version in it.
        to: The folder that is served.
        metadata: The lineage store. By default it is `lineage.sqlite` in the folder of exports.

    Returns:
        The path of the new version.
    """
    export, serving = Export(Path(model)), Path(to)
    store = store_for(export.path, metadata)
    with pushing.pushed(export, serving, store) as (done, verdict), open_lineage(store) as history:
        sources = [_model(export), _blessing(export, verdict)]
        history.record("push", {}, sources, _pushed(export, done))
        replaced = pushing.served_in(serving)
    register_model("served", done.version, source_of_export(export, metadata))
    if replaced and not verdict["against"]:
        _log.warning("It replaces %s, and was blessed without --against.", replaced.path)
    return done.version


def rollback(serving: str | PathLike[str]) -> Path:
    """Withdraws the highest version from the folder that is served.

    Args:
        serving: A folder that `push` wrote. Nothing else is needed.

    Returns:
        The path of the version that is served instead.
    """
    withdrawn, restored = pushing.roll_back(Path(serving))
    _log.info("Moved version %s to %s.", withdrawn.name, withdrawn)
    return restored


def lineage(model: str | PathLike[str], *, metadata: Store = None) -> dict[str, Any]:
    """Traces a served or exported version back to its input files.

    Args:
        model: A folder that `export` or `push` wrote, or one version in it. For a run it only
            names the sites, and for a coordinator's kit it lists all its `models`.
        metadata: The lineage store. By default it is the one that recorded the version.

    Returns:
        A dict with `pushed`, `blessing`, `model`, `evaluation`, `run`, `dataset` and `inputs`, as
        far as they were recorded. Their folders need not exist any longer. `sites` are the real
        sites whose rows the model has learnt from, and `withdrawn` those of them that are revoked.
    """
    if (kind := folders.kind_of(path := Path(model))) == "kit":
        models = register.entries(Kit(path, of_site=False).path)
        named = {key: {site for m in models for site in m[key]} for key in ("sites", "withdrawn")}
        return {"models": models, **{key: sorted(sites) for key, sites in named.items()}}
    traced = {} if kind == "run" else _traced(Export(path), metadata)
    source = provenance.source_of_run(Run(path)) if kind == "run" else _source(Export(path), traced)
    return {**traced, "sites": source.sites, "withdrawn": withdrawn_from(source)}


def source_of_export(export: Export, metadata: Store = None) -> provenance.Source:
    """Returns the sites that an export has learnt from, and their kit if its lineage is known."""
    traced = {}
    if export.manifest["sites"] != []:
        with contextlib.suppress(InputError):
            traced = _traced(export, metadata) if is_installed() else {}
    return _source(export, traced)


def register_model(kind: str, path: Path, source: provenance.Source) -> None:
    """Tells the coordinator of a model that has learnt from its sites."""
    register.enter(source.kit, kind, path, source.sites)
    if gone := withdrawn_from(source):
        _log.warning("%s has learnt from the rows of %s, now revoked.", path, ", ".join(gone))


def _source(export: Export, traced: dict[str, Any]) -> provenance.Source:
    sites, run = export.manifest["sites"], traced.get("run", {})
    # An earlier release's export does not list its sites, so its run must tell.
    if sites is None and run and folders.kind_of(Path(run["path"])) == "run":
        stored = Run(Path(run["path"]))
        fingerprint = export.manifest["dataset_fingerprint"]
        if fingerprint in (None, stored.manifest["dataset"]["fingerprint"]):
            return provenance.source_of_run(stored)._replace(path=export.path)
    return provenance.Source(export.path, sites, Path(run["kit"]) if run.get("kit") else None)


def _traced(export: Export, metadata: Store) -> dict[str, Any]:
    push = pushing.read(export)
    store = store_for(export.path, metadata or (push.store if push else None))
    if is_installed() and not store.is_file():
        raise InputError(f"The lineage store {store} does not exist. Name it with --metadata.")
    with open_lineage(store) as history:
        traced = history.trace(_pushed(export, push) if push else _model(export))
    if not traced:
        raise InputError(
            f"{store} knows nothing of {export.path}. Either its files have changed, or another "
            "store recorded it: name that with --metadata."
        )
    return traced


def store_for(version: Path, metadata: Store) -> Path:
    return Path(metadata) if metadata else version.resolve().parent / LINEAGE


def record_export(
    history: Lineage,
    export: Export,
    version: Path,
    run: Run,
    dataset: Dataset | None,
    summary: dict[str, Any] | None,
    kit: Path | None,
) -> None:
    """Records an export, and its run and dataset. `export` is still a draft of `version`, and `kit`
    is the coordinator's whose sites the run has learnt from."""
    link, options = run.manifest["dataset"], run.manifest["options"]
    # A private export has no fingerprint, since guesses of a client's rows could be tested against
    # it. The same goes for any hash of the dataset's files or of the run's manifest.
    fingerprint = export.manifest["dataset_fingerprint"]
    name = fingerprint or link["path"]
    examples = Artifact("dataset", name, Path(link["path"]), {"fingerprint": fingerprint})
    if dataset and fingerprint:
        examples = _record_dataset(history, dataset)
    facts = {key: export.manifest[key] for key in ("method", "rounds")}
    facts["public_data_sha256"] = run.manifest["public_data_sha256"]
    if kit:
        facts["kit"] = str(kit)
    content = run.manifest if fingerprint else export.manifest["weights_sha256"]
    identity = [str(run.path.resolve()), content, examples.identity, facts]
    trained = Artifact("run", folders.sha256_of_json(identity), run.path, facts)
    history.record("train", options, [examples], trained)
    sources = [trained]
    if summary:
        metric = main_metric(summary["task"])
        figures = {key: summary[key] for key in ("protocol", metric, f"{metric}_by_protocol")}
        sources.append(Artifact("evaluation", trained.identity, run.summary_file, figures))
        history.record("evaluate", {}, [trained], sources[-1])
    chosen = {key: export.manifest[key] for key in ("prototype", "client", "slim")}
    history.record("export", chosen, sources, _model(export, version))


def record_blessing(export: Export, verdict: dict[str, Any], data: Path, metadata: Store) -> None:
    options = {**verdict["thresholds"], "data": str(data.resolve())}
    with open_lineage(store_for(export.path, metadata)) as history:
        history.record("bless", options, [_model(export)], _blessing(export, verdict))


def _record_dataset(history: Lineage, dataset: Dataset) -> Artifact:
    manifest = dataset.manifest
    facts = {key: manifest[key] for key in ("fingerprint", "examples")}
    identity = folders.sha256_of_json([str(dataset.path.resolve()), manifest])
    examples = Artifact("dataset", identity, dataset.path, facts)
    inputs = []
    if files := manifest["inputs"]:
        first = Path(files[0]["path"])
        inputs = [Artifact("inputs", folders.sha256_of_json(files), first, {"files": files})]
    history.record("partition", manifest["options"], inputs, examples)
    return examples


def _model(export: Export, version: Path | None = None) -> Artifact:
    version = (version or export.path).resolve()
    facts = {key: export.manifest[key] for key in ("model_id", "weights_sha256")}
    return Artifact("model", f"{export.digest}/{version.name}", version, facts)


def _blessing(export: Export, verdict: dict[str, Any]) -> Artifact:
    facts = {key: verdict[key] for key in ("metric", "checks", "against", "dataset_fingerprint")}
    facts["blessed"] = int(verdict["blessed"])  # the name and type that TFX uses
    return Artifact("blessing", verdict["id"], export.path / blessing.FOLDER, facts)


def _pushed(export: Export, push: pushing.Push) -> Artifact:
    facts = {"pushed": 1, "pushed_version": push.version.name}  # the names that TFX uses
    return Artifact("pushed", f"{export.digest}/{push.id}", push.version, facts)
