"""`report`: what goes on the page."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib

from keras_models.base.errors import InputError
from pipelines.reports.charts import calibration, general
from pipelines.reports.charts.canvas import STYLE
from pipelines.reports.charts.differences import paired_differences
from pipelines.reports.charts.methods import own_charts
from pipelines.reports.document import Code, Part, document
from pipelines.reports.finished_run import FinishedRun
from pipelines.reports.text import comparison, verdict
from pipelines.reports.text import run as run_text
from pipelines.reports.text.clients import ON_A_PAGE, client_notes, client_table
from pipelines.reports.text.figures import PROTOCOLS, metric_of
from tfx_artifacts.store import folders

_CLIENTS_BY_METHOD = 20


def report(folder: str | PathLike[str]) -> Path:
    """Writes `report.html` in a run or a comparison, and returns its path."""
    path = Path(folder)
    if (kind := folders.kind_of(path)) not in ("run", "comparison"):
        raise InputError(f"{path} is no run or comparison. Pass what train or compare wrote.")
    title = f"{kind.capitalize()} {path.resolve().name}"
    with matplotlib.rc_context(STYLE):
        page = document(title, _of_run(path) if kind == "run" else _of_comparison(path))
    with folders.new_file(path / "report.html") as draft:
        draft.write_text(page, "utf-8")
    return path / "report.html"


def _of_run(path: Path) -> Iterator[Part]:
    finished = FinishedRun(path)
    summary = finished.summary
    yield Part("", [[*run_text.answers(summary)]])
    yield Part("Figures", [run_text.protocol_table(summary), *run_text.sentences(summary)])
    for protocol, own in summary["protocols"].items():
        if clients := own.get("clients"):
            table = client_table(clients, metric_of(summary), ON_A_PAGE)
            notes = client_notes(clients, ON_A_PAGE, "summary.json")
            yield Part(f"By client, {PROTOCOLS[protocol]}, with 95% intervals", [table, *notes])
    yield from _pictures({summary["method"]: [finished]})
    yield Part("Options", [run_text.describe_options(finished.run.manifest["options"])])


def _of_comparison(path: Path) -> Iterator[Part]:
    folders.read_manifest(path, "comparison")
    if not (path / "comparison.json").exists():
        raise InputError(f"{path} is unfinished. Run the same `fedweave compare` again.")
    found: dict[str, Any] = folders.read_json(path / "comparison.json")
    groups = {
        name: [FinishedRun(path / run) for repeat in own["repeats"] for run in repeat["runs"]]
        for name, own in found["variants"].items()
        if name not in found.get("dropped", ())
    }
    if "verdict" in found:
        command = Code(found["verdict"]["export"])
        yield Part("", [[*verdict.answers(found)], verdict.export_note(found), command])
    yield Part("Paired differences", [[*paired_differences(found)]])
    yield Part("Terms of the comparison", [*comparison.terms(found), *comparison.notes(found)])
    for title, table, remarks in (
        *comparison.sections(found),
        *comparison.by_client(found, ON_A_PAGE),
        *comparison.methods_by_client(found, _CLIENTS_BY_METHOD),
    ):
        yield Part(title, [table, *remarks])
    yield from _pictures(groups)


def _pictures(groups: general.Groups) -> Iterator[Part]:
    yield Part("Learning", [[*general.learning_curves(groups)]])
    if any(runs[0].summary.get("privacy") for runs in groups.values()):
        yield Part("Clients", ["With differential privacy, nothing of any client is drawn."])
        return
    yield Part("Probabilities", [[*calibration.curves(groups)]])
    dataset = next(iter(groups.values()))[0].run.dataset_if_there()
    labels = [general.label_map(dataset)] if dataset and not dataset.sites else []
    lost = "" if dataset else "The dataset has been moved, so the charts that need it are left out."
    yield Part("Clients", [lost, [*general.client_spread(groups), *labels]])
    for name, (first, *others) in groups.items():
        title = f"{name}, in its first run" if others else name
        pictures = [*general.confusion(first), *general.scores_by_output(first), *own_charts(first)]
        yield Part(title, [pictures])
