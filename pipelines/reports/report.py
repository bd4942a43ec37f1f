"""`report`: the web page of a run or a comparison, which adds charts to its text."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import matplotlib

from keras_models.base.errors import InputError
from pipelines.reports import charts
from pipelines.reports.documents import Document, Section, to_html
from pipelines.reports.task_pictures import task_pictures
from pipelines.reports.text.comparison import by_client_and_method, comparison_document
from pipelines.reports.text.figures import CLIENTS_ON_A_PAGE, describe_options
from pipelines.reports.text.run import run_document
from tfx_artifacts.store import folders

_CLIENTS_BY_METHOD = 20


def report(folder: str | PathLike[str]) -> Path:
    """Writes `report.html`, a page that needs no other file, into a run or a comparison.

    Args:
        folder: A folder that `train` or `compare` wrote.

    Returns:
        The path of the page.
    """
    path = Path(folder)
    if (kind := folders.kind_of(path)) not in ("run", "comparison"):
        raise InputError(f"{path} is no run or comparison. Pass what train or compare wrote.")
    with matplotlib.rc_context(charts.STYLE):
        document = _run_page(path) if kind == "run" else _comparison_page(path)
        page = to_html(document._replace(title=f"{document.title} {path.resolve().name}"))
    with folders.new_file(path / "report.html") as draft:
        draft.write_text(page, "utf-8")
    return path / "report.html"


def _run_page(path: Path) -> Document:
    run = charts.FinishedRun(path)
    document = run_document(run.summary, brief=False)
    document.sections.extend(_charts({run.summary["method"]: [run]}))
    document.sections.append(Section("Options", [describe_options(run.manifest["options"])]))
    return document


def _comparison_page(path: Path) -> Document:
    folders.read_manifest(path, "comparison")
    if not (path / "comparison.json").exists():
        raise InputError(f"{path} is unfinished. Run the same `fedweave compare` again.")
    comparison = folders.read_result(path / "comparison.json")
    groups = {
        name: [
            charts.FinishedRun(path / run)
            for repeat in variant["repeats"]
            for run in repeat["runs"]
        ]
        for name, variant in comparison["variants"].items()
        if name not in comparison["dropped"]
    }
    document = comparison_document(comparison, CLIENTS_ON_A_PAGE)
    differences = Section("Paired differences", [*charts.paired_differences(comparison)])
    document.sections.insert(0, differences)
    document.sections.extend(by_client_and_method(comparison, _CLIENTS_BY_METHOD))
    document.sections.extend(_charts(groups))
    return document


def _charts(groups: charts.Groups) -> Iterator[Section]:
    yield Section("Learning", [*charts.learning_curves(groups)])
    if any(runs[0].summary["privacy"] for runs in groups.values()):
        yield Section("Clients", ["With differential privacy, no chart shows any client's data."])
        return
    yield Section("Probabilities", [*charts.probability_curves(groups)])
    yield Section("Clients", [*charts.client_spread(groups), *charts.label_map(groups)])
    for name, (first, *others) in groups.items():
        pictures = (
            picture for draw in (task_pictures, *charts.RUN_CHARTS) for picture in draw(first)
        )
        yield Section(f"{name}, in its first run" if others else name, [*pictures])
