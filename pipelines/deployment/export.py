"""The `export` command, which needs neither TFF nor the run's dataset."""

import dataclasses
import logging
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.architectures.names import HUB, Name
from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from keras_models.experts.budgets import UNLIMITED
from keras_models.predictor_registry import without_clients
from keras_models.predictors import slim as slimming
from keras_models.predictors.base import with_fixed
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.single import SingleModel
from keras_models.preprocessing.encoders import Encoder, WindowEncoder
from keras_models.tasks.own_metric import without_own_metric
from pipelines.data.series import SERIES_KEYS
from pipelines.data.unlabelled import read_unlabelled
from pipelines.deployment.calibration import choose_calibration
from pipelines.deployment.release import Store, record_export, register_model, store_for
from pipelines.loading.encoder import stored_encoder
from pipelines.loading.server_data import encode_table
from pipelines.loading.trained_model import TrainedModel, trained_model
from pipelines.options.commands import FILE_OPTIONS, ExportOptions
from pipelines.reports.model_card import model_card
from pipelines.runs import provenance
from pipelines.sites.paths import run_at
from tfx_artifacts.export import drift, saved_model, writer
from tfx_artifacts.export.signatures import Servable, places_of
from tfx_artifacts.export.text_signatures import TextServable
from tfx_artifacts.release.lineage import open_lineage
from tfx_artifacts.store import arrays, folders

# The keys of a feature that an export's manifest lists. A .keras file also needs the scaling.
_FEATURE_KEYS = (
    "column",
    "input",
    "type",
    "shape",
    "bit_depth",
    "date_order",
    "optional",
    "percent",
    "unit",
    "years_ahead",
    "missing_values",
    *SERIES_KEYS,
)
_SCALING_KEYS = ("mean", "scale", "flag_missing")
_log = logging.getLogger("fedweave")


def export(
    run: str | PathLike[str], out: str | PathLike[str], *, metadata: Store = None, **options: Any
) -> Path:
    """Writes a run's model as a SavedModel, or as a Keras file.

    Args:
        run: A folder that `train` wrote, or a site's state.
        out: The folder in which to write the next version. A name that ends in `.keras` gets a
            Keras file instead, if the run has a single model.
        metadata: The lineage store. By default it is `lineage.sqlite` in `out`.
        **options: The fields of `ExportOptions`.

    Returns:
        The new version's folder, or the Keras file.
    """
    (settings,) = parse_options(options, ExportOptions)
    path = Path(out)
    to_keras = path.suffix == ".keras" and not path.is_dir()
    calibrates = settings.calibrate or settings.threshold is not None
    if calibrates and (settings.slim or to_keras):
        raise InputError(
            "--slim and .keras files carry no temperature or threshold. Leave one out."
        )
    if to_keras and settings.slim:
        raise InputError("--slim writes a SavedModel and TFLite. Pass a folder for --out.")
    trained = run_at(Path(run))
    target = path if to_keras else saved_model.next_version(path)
    model = trained_model(
        trained, prototype=settings.prototype, client=settings.client, best=settings.best
    )
    if to_keras:
        return _write_keras_file(model, target)
    if settings.budget is not None:
        model = _within_budget(model, int(settings.budget))
    summary = folders.read_result(trained.summary_file) if trained.summary_file.exists() else None
    if summary and summary["kept_round"] != model.round:  # its figures are of other weights
        summary = None
    calibration = None
    if calibrates:
        calibration = choose_calibration(model, summary, settings)
    return write_export(model, target, summary, settings.slim, calibration, metadata)


def write_export(
    model: TrainedModel,
    version: Path,
    summary: dict[str, Any] | None = None,
    slim: str | None = None,
    calibration: dict[str, Any] | None = None,
    metadata: Store = None,
) -> Path:
    """Writes `model` as `version`. Pass the run's `summary` only if it describes this model."""
    run = model.run
    features, classes = run.manifest["features"], run.manifest["classes"]
    encoder, device = stored_encoder(run), None
    if slim:
        model, device = _for_device(model, encoder, Path(slim))
    source = provenance.source_of_run(run)
    description = _describe(model, source.sites, device, calibration)
    parameters = model.parameters
    for name, like in ({} if slim else model.predictor.optional_fixed).items():
        if (stored := run.load_arrays(name, like)) is not None:
            parameters = with_fixed(parameters, **{name: stored})
    predictor, model_id = model.predictor, description["model_id"]
    servable = (
        TextServable(encoder, predictor, parameters, model_id)
        if isinstance(encoder, WindowEncoder)
        else Servable(encoder, predictor, parameters, classes, model_id, calibration)
    )
    dataset = run.dataset_if_there()
    rebuild = None
    if not slim and model.client is None and (options := _options_for_sites(model)):
        rebuild = {
            "predictor": without_clients(model.spec),
            "places": places_of(model.parameters, parameters),
            **{key: run.manifest[key] for key in ("features", "encoder", "task")},
            "options": options,
        }
    with folders.new_folder(version) as draft:
        writer.write_saved_model(servable, draft, description, without_own_metric(rebuild))
        written = saved_model.Export(draft)
        card = model_card(written.manifest, run.manifest, dataset, summary)
        (draft / saved_model.MODEL_CARD).write_text(card, "utf-8")
        if slim:
            converted = writer.to_tflite(features, model.predictor, model.parameters, classes)
            (draft / saved_model.TFLITE).write_bytes(converted)
        with open_lineage(store_for(version, metadata)) as history:
            record_export(history, written, version, run, dataset, summary, source.kit)
    register_model("export", version, source)
    return version


def _options_for_sites(model: TrainedModel) -> dict[str, Any] | None:
    """Returns the options to which sites apply their policies before they score the model.

    A simulation tells only its method, and nothing if its model's spec names a client or a path.
    """
    manifest = model.run.manifest
    if "run_id" in manifest:
        options: dict[str, Any] = manifest["options"] | dict.fromkeys(FILE_OPTIONS)
        return options | {"sites": [], "unseen_sites": []}
    specs = filter(None, [*manifest["models"].values(), manifest["encoder"]])
    names = [Name.parse(spec["name"]) for spec in specs]
    is_public = all(name.kind == "built_in" or name.base.startswith(HUB) for name in names)
    is_anonymous = is_public and not model.spec.get("budgets")
    return {"method": manifest["options"]["method"]} if is_anonymous else None


def _write_keras_file(model: TrainedModel, path: Path) -> Path:
    manifest, features = model.run.manifest, model.run.manifest["features"]
    kinds = {feature["type"] for feature in features}
    advice = "Pass a folder for --out, to get a SavedModel."
    if type(model.predictor) is not SingleModel:
        raise InputError(
            f"A .keras file holds one model, and {manifest['options']['method']} predicts with "
            f"several parts, or adapts it. {advice}"
        )
    if manifest["encoder"] or not (kinds == {"image"} or kinds <= {"number", "category"}):
        raise InputError(
            f"A .keras file can't hold text, arrays, mixed inputs or an --encoder. {advice}"
        )
    if path.exists():
        raise InputError(f"{path} exists. Choose another --out, or remove it.")
    source = provenance.source_of_run(model.run)
    described = _describe(model, source.sites, None)
    for listed, feature in zip(described["features"], features, strict=True):
        listed |= {key: feature[key] for key in _SCALING_KEYS if key in feature}
    with folders.new_file(path) as draft:
        writer.write_keras_file(model.predictor.network, model.parameters.model, described, draft)
    register_model("export", path, source)
    if "image" in kinds:
        _log.info("%s takes pixels from 0 to 255.", path)
    else:
        _log.warning(
            "%s takes encoded rows, not raw cells. Standardise the numbers and one-hot the "
            "categories as `features` in its metadata.json says.",
            path,
        )
    return path


def _within_budget(model: TrainedModel, budget: int) -> TrainedModel:
    routed = model.predictor.unadapted
    if not (isinstance(routed, RoutedExperts) and routed.bank.is_mixed):
        raise InputError(f"{model.run.path} has no experts of several sizes. Leave out --budget.")
    if budget < routed.least_budget:
        raise InputError(f"Too few experts fit. Pass --budget {routed.least_budget} or more.")
    parameters = with_fixed(model.parameters, budget=np.int64(min(budget, UNLIMITED)))
    return dataclasses.replace(model, parameters=parameters)


def _for_device(
    model: TrainedModel, encoder: Encoder, rows: Path
) -> tuple[TrainedModel, dict[str, Any]]:
    """Keeps only what the device with these rows needs. Also returns what was chosen for it."""
    features = model.run.manifest["features"]
    if features[0]["type"] == "text" or encoder.frozen:
        raise InputError(
            "--slim writes TFLite, which is not done for text or with an --encoder. Leave it out."
        )
    table, shape = read_unlabelled(rows, model.run.manifest)
    x = encode_table(encoder, features, table, shape)
    predictor, parameters = slimming.slim(model.predictor, model.parameters, x)
    chosen = parameters.fixed.keys() & {"experts", "label_mix"}
    device = {"rows": len(table), **{key: parameters.fixed[key].tolist() for key in sorted(chosen)}}
    return dataclasses.replace(model, predictor=predictor, parameters=parameters), device


def _describe(
    model: TrainedModel,
    sites: list[str] | None,
    slim: dict[str, Any] | None,
    calibration: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the export's manifest, but for the keys that depend on the SavedModel."""
    manifest, parameters = model.run.manifest, model.parameters
    identity = [arrays.sha256(parameters), model.spec, manifest["classes"], manifest["features"]]
    ledger = model.run.ledger()
    identity += [manifest["encoder"]] if manifest["encoder"] else []
    identity += [calibration] if calibration else []
    return {
        "model_id": folders.sha256_of_json(identity)[:16],
        **{key: manifest["options"][key] for key in ("method", "adapt", "metric")},
        "adaptation": model.adaptation,
        "calibration": calibration,
        "prototype": model.prototype,
        "client": model.client,
        "slim": slim,
        "rounds": model.round,
        "weights_sha256": arrays.sha256(parameters.model),
        # Whoever knew all rows but one client's could test guesses of those against a hash.
        "dataset_fingerprint": None if ledger else manifest["dataset"]["fingerprint"],
        "sites": sites,
        "splits": manifest["splits"],
        "privacy": ledger.statement() if ledger else None,
        **{key: manifest[key] for key in ("label", "decimal_commas", "classes")},
        "task": without_own_metric(manifest["task"]),
        "features": [
            {key: feature[key] for key in (*_FEATURE_KEYS, *drift.KEYS) if key in feature}
            for feature in manifest["features"]
        ],
    }
