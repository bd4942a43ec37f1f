"""`inspect` on a coordinator's kit: how the sites' columns compare, as far as each may tell."""

import collections
from pathlib import Path
from typing import Any

from keras_models.tasks.registry import task_class
from pipelines.data.schema.conflicts import described, gap_notes
from pipelines.options.training import TrainOptions
from pipelines.sites import agreement, comparing
from pipelines.sites.flare import connect_with_kit
from pipelines.sites.site_rows import kind_of

_OPTIONS = {"method": "fedavg", "min_sites": 1}  # a site answers as it would for the plainest run


def inspect_sites(kit: Path) -> dict[str, Any]:
    """Asks the sites what they would tell before a run, and starts none."""
    with agreement.agreeing(kit, connect_with_kit, _OPTIONS, "inspecting the columns") as session:
        schema, label, reports, found = agreement.survey(session, TrainOptions())
        left_out = dict(session.refusals)
    outlines = comparing.outlines_of(schema, reports, label)
    kinds = {feature["column"]: kind_of(feature) for feature in schema.features}
    task = task_class(schema.task)
    if task.has_labels and (task.has_classes or not (task.outputs_may_differ or task.reads_series)):
        kinds |= {label: "class"} if task.has_classes else dict.fromkeys(schema.outputs, "target")
    columns = collections.defaultdict[str, dict[str, Any]](dict)
    for column in kinds:
        for site, outline in outlines.items():
            sizes = outline["sizes"].get(column)
            columns[column][site] = {
                "typical_size": sizes and sizes[1],
                "values": outline["values"].get(column),
                "missing_share": outline["missing"].get(column),
            }
    return {
        "format": "fedweave.sites",
        "task": schema.task,
        "label": label,
        "classes": schema.outputs,
        "sites": {
            site: {
                "examples": sum(sum(party["shares"].values()) for party in report["parties"]),
                "classes": report["outputs"],
                "tells_outline": bool(report["outline"]),
            }
            for site, report in sorted(reports.items())
        },
        "columns": [{"column": c, "kind": kind, "sites": columns[c]} for c, kind in kinds.items()],
        "conflicts": [conflict._asdict() for conflict in found],
        "stops": described(found, label) if found else None,
        "notes": gap_notes(outlines, label),
        "left_out": left_out,
    }
