"""`partition`: stage the input with Beam, plan where each row goes, and deal it out with Beam."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.options import InputError, deal_options
from pipelines.data import plan, runners, statistics
from pipelines.data.dataset import CLIENTS_FILE
from pipelines.data.options import PartitionOptions
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import Request, Source
from pipelines.data.survey import Survey, column_types, require_no_held_out_rows, survey
from pipelines.data.transforms import Block, Deal, Layout, Profile, Stage
from tfx_artifacts import folders

_BUCKET_VALUES = 2**23


def partition(
    input: str | PathLike[str],
    out: str | PathLike[str],
    *,
    beam_options: Sequence[str] = (),
    **options: Any,
) -> Path:
    """Writes a federated dataset at `out`. `options` are the fields of `PartitionOptions`."""
    if options.get("server_data"):
        options["server_data"] = str(options["server_data"])
    (settings,) = deal_options(options, PartitionOptions)
    runner = runners.beam_options(beam_options)
    sources, origins = _open(Path(input).absolute(), settings)
    with folders.new_folder(Path(out)) as draft:
        scratch = draft / "scratch"
        scratch.mkdir()
        runners.run(Stage(scratch), list(enumerate(sources)), runner)
        blocks = Block.all_in(scratch)
        found = survey(sources, origins, blocks, settings)
        decided = plan.make_plan(found.census, settings)
        if settings.server_data and sources[-1].has_clients:
            own = [block for block in blocks if block.source == len(sources) - 1]
            require_no_held_out_rows(own, decided.clients, settings.server_data)
        starts = np.cumsum([0, *found.block_rows]).tolist()
        for block, start, end in zip(blocks, starts, starts[1:], strict=False):
            np.save(block.file("npy"), decided.placements[start:end])

        if not sources[0].image_shape:
            runners.run(Profile(), blocks, runner)
        features, styles = column_types(sources, blocks, settings)
        layout = Layout(draft, scratch, features, styles, _bucket_starts(decided, features))
        runners.run(Deal(layout), list(zip(blocks, starts, strict=False)), runner)

        reports = [folders.read_json(layout.report(at)) for at in range(len(layout.bucket_starts))]
        shutil.rmtree(scratch)
        inputs = [
            {"path": str(path), "bytes": path.stat().st_size, "sha256": folders.sha256_of(path)}
            for path in dict.fromkeys(source.path for source in sources)
        ]
        _describe(layout, sources[0], settings, found, decided, reports, inputs)
    return Path(out)


def _open(path: Path, options: PartitionOptions) -> tuple[list[Source], list[int]]:
    request = Request(label=options.label, client=options.client_column, drop=options.drop)
    sources = open_sources(path, request)
    main, origins = sources[0], [plan.MAIN, plan.TEST_SPLIT][: len(sources)]
    if options.server_data:
        server_path = Path(options.server_data).absolute()
        if server_path.exists() and server_path.samefile(path):
            raise InputError("--server_data is the input itself. Use --server_share instead.")
        request = Request(
            label=options.label,
            client=options.client_column,
            client_optional=True,
            inputs=main.inputs,
        )
        sources.append(open_sources(server_path, request)[0])
        origins.append(plan.SERVER_FILE)
    for other in sources[1:]:
        if (other.image_shape, other.inputs) != (main.image_shape, main.inputs):
            raise InputError(
                f"{other.where(0)} is {other.row_shape}, and {main.where(0)} is {main.row_shape}. "
                "Give them the same shape."
            )
    shape = main.image_shape
    if options.domains and (not shape or shape[0] != shape[1]):
        raise InputError(
            f"--domains turns square images, and a row of {path} is {main.row_shape}. Leave it out."
        )
    if options.categorical and path.suffix.lower() == ".npz":
        raise InputError("--categorical is for CSV files. Leave it out, or save the table as CSV.")
    return sources, origins


def _bucket_starts(decided: plan.Plan, features: list[dict[str, Any]]) -> np.ndarray:
    parts = decided.placements["part"]
    sizes = np.bincount(parts[parts >= 0])
    width = sum(int(np.prod(feature.get("shape", 8))) for feature in features)
    return np.unique((np.cumsum(sizes) - sizes) * width // _BUCKET_VALUES, return_index=True)[1]


def _describe(
    layout: Layout,
    source: Source,
    options: PartitionOptions,
    found: Survey,
    decided: plan.Plan,
    reports: list[dict[str, Any]],
    inputs: list[dict[str, Any]],
) -> None:
    placed = int((decided.placements["part"] >= 0).sum())
    if (written := sum(report["rows"] for report in reports)) != placed:
        raise RuntimeError(f"The Beam runner wrote {written} of {placed} rows.")
    folder, features = layout.dataset, layout.features
    if not source.image_shape:
        pieces = zip(*(report["statistics"] for report in reports), strict=True)
        features = [
            statistics.fitted(f, list(own)) for f, own in zip(features, pieces, strict=True)
        ]
    idle = [feature["column"] for feature in features if not statistics.is_informative(feature)]
    why = "each is constant, or text that hardly ever repeats, in the training rows"
    if len(idle) == len(features):
        raise InputError(
            f"{source.path} has no column to learn from: {why}. Add numbers or categories."
        )
    notes = [*found.notes, *decided.notes]
    if idle:
        notes.append(f"The model ignores {', '.join(idle[:10])}{', …' * (len(idle) > 10)}: {why}.")
    if ids := [
        f["column"]
        for f in features
        if f["input"] in ("id", "index", "unnamed_0") and f["column"] not in idle
    ]:
        notes.append(f"{ids[0]!r} looks like a row number. If it is one, pass it to --drop.")
    if dated := [feature["column"] for feature in features if statistics.holds_dates(feature)]:
        notes.append(f"Dates are read as categories, as spelled, in: {', '.join(dated[:10])}.")

    (folder / CLIENTS_FILE).write_text(json.dumps(decided.clients))
    content = [found.census.classes, features, decided.clients, [r["checksums"] for r in reports]]
    manifest = {
        "fingerprint": hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        "examples": len(decided.placements),
        "unused_examples": len(decided.placements) - placed,
        "inputs": inputs,
        "label": source.label,
        "classes": found.census.classes,
        "features": features,
        "decimal_commas": "comma" in layout.styles[0].values(),
        "pools": decided.pools,
        "options": dataclasses.asdict(options),
        "notes": notes,
    }
    folders.write_manifest(folder, "dataset", manifest)
