"""Carries the columns, categories, classes and scales of the model in `--init` over to new data.

They keep their places, by name, so that the model's weights keep their meaning. New ones follow.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_models.architectures.names import is_file
from keras_models.base.errors import InputError, first_few
from keras_models.tasks.own_metric import without_own_metric
from keras_models.tasks.registry import stored_task
from pipelines.data.dataset import Dataset
from pipelines.data.readers.source import canonical
from pipelines.data.schema.conflicts import conflicts
from pipelines.data.schema.outlines import Outline
from pipelines.data.schema.statistics import Feature
from pipelines.runs.carried import CarriedDataset, packed_rows, places_in
from pipelines.runs.run import Run
from pipelines.training.seen import seen_rows
from tfx_artifacts.store import folders, keras_files, upgrade

Manifest = Mapping[str, Any]
_CLIPPED = 10  # standard deviations, beyond which the encoder tells no numbers apart
_log = logging.getLogger("fedweave")


def described_in(init: str) -> Manifest | None:
    """Returns the manifest of the run in `--init`, or of a file that `export` wrote."""
    if not is_file(init):
        return Run(Path(init)).manifest
    described = keras_files.notes_of(Path(init)).get("fedweave")
    return described and upgrade.with_task_and_features(described)


def continued(dataset: Dataset, init: str) -> Dataset:
    """Returns `dataset` as a run from `init` must see it. Raises if the two don't fit together."""
    if not (earlier := described_in(init)):
        return dataset
    carried = {
        "features": _features(earlier["features"], dataset, init),
        "task": _task(earlier, dataset, init),
    }
    if is_table(dataset.features):
        _require_same_coding(earlier, dataset, init)
    if dataset.sites or folders.kind_of(Path(init)) != "run":
        return CarriedDataset(dataset, carried)
    if (seen := seen_rows(Run(Path(init)), dataset)).size:
        sentence = f"{len(seen):,} rows are left out of the scores, since --init trained on them."
        carried |= {"seen_rows": packed_rows(seen), "left_out": [sentence]}
        _log.warning("%s", sentence)
    view = CarriedDataset(dataset, carried)
    is_tested = view.ids(("anchor", "train"), "test") or view.numbers("unseen")
    if seen.size and not (is_tested or view.pools["global_test"]["examples"]):
        raise InputError(
            f"{init} trained on every test row of {dataset.path}. Partition with the --seed and "
            "the shares of its own dataset, or add new rows."
        )
    return view


def is_table(features: list[Feature]) -> bool:
    return any(feature["type"] in ("number", "category") for feature in features)


def _features(earlier: list[Feature], dataset: Dataset, init: str) -> list[Feature]:
    """Text and images are read as before anyway. An array keeps its channels' scaling."""
    before, now = (
        {canonical(f["column"]): f for f in features if is_table([f])}
        for features in (earlier, dataset.features)
    )
    if lacking := [feature["column"] for name, feature in before.items() if name not in now]:
        raise InputError(
            f"{init} reads {first_few(lacking)}, which {dataset.path} has not as a feature. Add "
            "the column, empty if need be, or leave out --init."
        )
    if added := [feature["column"] for name, feature in now.items() if name not in before]:
        _log.info("These columns are new to %s: %s.", init, first_few(added))
    table = [_feature(before[name], now.pop(name), init) for name in before]
    others = [feature for feature in dataset.features if not is_table([feature])]
    if others and all(earlier[0].get(key) == others[0].get(key) for key in ("type", "shape")):
        others[0] = others[0] | {
            key: earlier[0][key] for key in ("mean", "scale") if key in earlier[0]
        }
    return [*others, *table, *now.values()]


def _feature(old: Feature, new: Feature, init: str) -> Feature:
    column = new["column"]
    is_empty = new["missing_share"] == 1 or not (old.get("scale") or old.get("vocabulary"))
    if _form(old) != _form(new) and not (is_empty and old["type"] == new["type"]):
        raise InputError(
            f"{init} reads {column!r} as {_form(old)}, and this dataset as {_form(new)}. Write it "
            "as before, give it that type with --numeric or --categorical, or leave out --init."
        )
    codes = [*dict.fromkeys([*old.get("missing_values", ()), *new.get("missing_values", ())])]
    new = new | ({"missing_values": codes} if codes else {})
    if new["type"] == "category":
        if added := [value for value in new["vocabulary"] if value not in old["vocabulary"]]:
            _log.info("%r has new categories: %s.", column, first_few(list(map(repr, added))))
        return new | {"vocabulary": [*old["vocabulary"], *added]}
    scaling = {key: old[key] for key in ("mean", "scale")} if old["scale"] else {}
    return new | scaling | {"flag_missing": old["flag_missing"] or new["flag_missing"]}


def _form(feature: Feature) -> str:
    if feature["type"] == "category" or "date_order" in feature:
        return "dates" if "date_order" in feature else "categories"
    return f"numbers in {feature['unit']}" if "unit" in feature else "numbers"


def _task(earlier: Manifest, dataset: Dataset, init: str) -> dict[str, Any]:
    """Keeps the model's outputs first, with their statistics. If none recurs, the task is new."""
    old, new = stored_task(without_own_metric(earlier)), dataset.task
    places = places_in(old.target_names, new.target_names)
    if old.kind != new.kind or not new.has_labels or max(places) < 0:
        return dict(new.settings)
    if new.target_names != new.names:  # its outputs were chosen from the data, as times are
        return dict((old if min(places) >= 0 else new).settings)
    added = [n for n, place in enumerate(places) if place < 0]
    if added:
        _log.info("New to %s: %s.", init, first_few([new.names[n] for n in added]))
    if gone := [name for place, name in enumerate(old.names) if place not in places]:
        if not new.outputs_may_differ:
            raise InputError(
                f"{init} also predicts {first_few(gone)}. Add that to --label, or leave out --init."
            )
        if 2 * len(gone) >= old.outputs:  # it is being tuned for a narrower task
            _log.info("The model no longer predicts %s, which no row has now.", first_few(gone))
            return dict(new.settings)
        _log.info("The model keeps %s, which no row has now.", first_few(gone))
    by_output = {
        key: [*old.settings[key], *(values[n] for n in added)]
        for key, values in new.settings.items()
        if isinstance(values, list) and len(values) == new.outputs
    }
    return {**new.settings, **by_output}


def _require_same_coding(earlier: Manifest, dataset: Dataset, init: str) -> None:
    """Compares the two as it would two sites, and refuses numbers that the model can't see."""
    exempt = set(map(canonical, dataset.manifest["options"]["may_differ"]))
    label = dataset.manifest["label"]
    outlines = {
        "--init": outline_of_model(earlier, label),
        "the dataset": outline_of_model(dataset.manifest, label),
    }
    found = list(map(str, conflicts(outlines, exempt)))
    before = {canonical(feature["column"]): feature for feature in earlier["features"]}
    for new in dataset.features:
        old = before.get(name := canonical(new["column"]), {})
        is_compared = old.get("scale") and new.get("scale") and "date_order" not in new
        is_compared = is_compared and "shape" not in new
        is_far = is_compared and abs(new["mean"] - old["mean"]) > _CLIPPED * old["scale"]
        if is_far and name not in exempt:
            found.append(f"{new['column']!r} was near {old['mean']:.3g}, not {new['mean']:.3g}.")
    if found:
        raise InputError(
            f"{dataset.path} does not fit {init}: {' '.join(found[:3])} Write the column as "
            "before, or leave out --init. If the change is real, partition with --may_differ COL."
        )


def outline_of_model(manifest: Manifest, label: str) -> Outline:
    """Estimates an outline from a manifest, as if each column of numbers were bell-shaped."""
    outline: Outline = {"sizes": {}, "values": {}, "missing": {}}
    task = stored_task(manifest)
    if task.has_classes:
        outline["values"][label] = task.names
    for feature in (feature for feature in manifest["features"] if "shape" not in feature):
        column, size, scale = feature["column"], abs(feature.get("mean", 0)), feature.get("scale")
        if values := [value for value in feature.get("vocabulary") or () if value]:
            outline["values"][column] = values
        elif scale and size > scale and "date_order" not in feature:
            bands = (size + side * 0.77 * scale for side in (-1, 0, 1))
            outline["sizes"][column] = [float(f"{band:.2g}") for band in bands]
    return outline
