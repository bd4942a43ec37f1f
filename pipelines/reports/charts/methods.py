"""The charts of one method's own workings. Each is drawn if the run has what it shows."""

import itertools
from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipelines.data.dataset import Dataset
from pipelines.reports.charts.canvas import add_legend, heat_map, new_axes, short
from pipelines.reports.document import Picture
from pipelines.reports.finished_run import FinishedRun

_MAX_CLIENTS, _MAX_NAMES, _WINDOWS, _EMBEDDED_ROWS = 200, 30, 25, 400


def own_charts(finished: FinishedRun) -> Iterator[Picture]:
    for chart in (_routing, _load, _lambdas, _features, _line, _gate_weights):
        yield from chart(finished)


def _routing(finished: FinishedRun) -> Iterator[Picture]:
    if rows := finished.summary.get("rows_by_expert"):
        names = sorted([*rows][:_MAX_CLIENTS], key=lambda name: int(np.argmax(rows[name])))
        experts = [*map(str, range(len(rows[names[0]])))]
        axes = heat_map("Who is routed where", [rows[name] for name in names], names, experts)
        axes.set(xlabel="expert", ylabel="client")
        yield Picture(
            axes.figure, f"Percent of each client's rows: {finished.summary['protocol']}."
        )


def _load(finished: FinishedRun) -> Iterator[Picture]:
    if not any(load := finished.summary.get("expert_load", ())):
        return
    rows = finished.history[1:]
    counts = np.array([[row[f"load_{expert}"] for expert in range(len(load))] for row in rows])
    windows = np.array_split(np.arange(len(rows)), min(_WINDOWS, len(rows)))
    sums = np.array([counts[own].sum(axis=0) for own in windows])
    shares = sums / np.maximum(sums.sum(axis=1, keepdims=True), 1)
    axes, edges = new_axes("Expert load"), [0, *(own[-1] + 1 for own in windows)]
    areas = axes.stackplot(edges, np.vstack([shares, shares[-1]]).T, step="post")
    axes.set(xlabel="round", xlim=(0, len(rows)), ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(load) <= 10:
        add_legend(axes, [*map(str, range(len(load)))], areas, 5)
    yield Picture(axes.figure, "Each expert's share of the ordinary clients' choices.")


def _lambdas(finished: FinishedRun) -> Iterator[Picture]:
    names, rows = [*finished.run.manifest["predictor"].get("members", ())], finished.history[1:]
    if not (rows and names and f"lambda_{names[0]}_{names[0]}" in rows[0]):
        return
    means = [[np.mean([row[f"lambda_{s}_{t}"] for row in rows]) for t in names] for s in names]
    axes = heat_map("λ: who learns from whom", means, names, names)
    axes.set(xlabel="teacher", ylabel="student")
    yield Picture(axes.figure, "Percent of each student's λ, as the mean over rounds.")


def _features(finished: FinishedRun) -> Iterator[Picture]:
    spec = finished.run.manifest["predictor"]
    if spec["kind"] != "prototypes" or not (dataset := finished.run.dataset_if_there()):
        return
    from sklearn.manifold import TSNE

    from pipelines.clients.store import Feed
    from pipelines.loading.encoder import stored_encoder
    from pipelines.runs.trained_model import trained_model

    feed = Feed(dataset, 0, encoder=stored_encoder(finished.run))
    x, y = feed.read(*_enough_tests(dataset), share="test")
    rows = np.random.default_rng(0).permutation(len(y))[:_EMBEDDED_ROWS]
    x, y = x.numpy()[rows], y.numpy()[rows]
    for name in spec["members"] if len(rows) >= 10 else ():
        model = trained_model(finished.run, prototype=name)
        features = model.predictor.network.infer(model.parameters.model, x, "features").numpy()
        points = TSNE(perplexity=min(30, len(y) / 4), init="random", random_state=0)
        points, axes = points.fit_transform(features), new_axes(f"Features of {short([name])[0]}")
        labels = np.unique(y)
        dots = [axes.scatter(*points[y == label].T, 8, lw=0) for label in labels]
        axes.set_axis_off()
        if len(labels) <= 10:
            add_legend(axes, [dataset.classes[label] for label in labels], dots, 3)
        yield Picture(axes.figure, f"t-SNE of {len(y)} test rows, coloured by label.")


def _enough_tests(dataset: Dataset) -> list[int]:
    """Clients from all over the dataset, whose test shares hold several times the rows drawn."""
    numbers = np.random.default_rng(0).permutation(dataset.numbers("anchor", "train")).tolist()
    sizes = itertools.accumulate(dataset.clients[number]["shares"]["test"] for number in numbers)
    return numbers[: 1 + sum(size < 5 * _EMBEDDED_ROWS for size in sizes)]


def _line(finished: FinishedRun) -> Iterator[Picture]:
    found, dataset = finished.summary.get("diagnostics"), finished.run.dataset_if_there()
    is_lss = finished.summary["method"] == "lss"
    if not found and is_lss and dataset and len(dataset.numbers("anchor", "train")) > 1:
        from pipelines.options import training
        from pipelines.training import devices, diagnostics

        with devices.open_runtime(training.RuntimeOptions()):
            found = diagnostics.diagnose(finished.run, dataset)
    if not found:
        return
    line, axes = found["line"], new_axes("Loss along a line")
    axes.plot(line["positions"], line["losses"], marker=".")
    axes.set_xticks([0, 0.5, 1], short([line["clients"][0], "their mean", line["clients"][1]]))
    yield Picture(
        axes.figure,
        "From one client's model to another's, on the training rows of both. A dip means that "
        "they average well. "
        f"The Hessian's top eigenvalue is {found['top_eigenvalue']['value']:.3g}.",
    )


def _gate_weights(finished: FinishedRun) -> Iterator[Picture]:
    if not (weights := finished.summary.get("shared_weight_by_client")):
        return
    named, title = len(weights) <= _MAX_NAMES, "Weight on the shared expert"
    axes = new_axes(title, 1.2 + 0.19 * len(weights) if named else 3.2)
    if named:
        names = sorted(weights, key=weights.get)
        axes.barh(range(len(names)), [weights[name] for name in names], tick_label=short(names))
    else:
        axes.hist([*weights.values()], bins=40, range=(0, 1))
        axes.set_ylabel("clients")
    axes.set_xlim(0, 1)
    yield Picture(axes.figure, "Each client's mean over its test share. The rest is on its own.")
