"""A heat map of clients against labels, beside the clients' sizes."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_models.base.errors import InputError, check_choice
from pipelines.data.dataset import Dataset
from pipelines.reports.document.terminal import printable
from pipelines.reports.label_mixes import label_skew, mixes, spread
from tfx_artifacts.store import folders

_MAX_CLIENTS, _MAX_NAMES = 300, 40


def draw_labels(dataset: Dataset, path: Path) -> None:
    """Saves the picture at `path`. Text has no labels, so its picture has only the sizes."""
    suffix = check_choice("ending of --picture:", path.suffix.lower(), (".png", ".svg", ".pdf"))
    if path.exists():
        raise InputError(f"{path} exists. Choose another file for --picture, or remove it.")
    clients, shown = dataset.clients, spread(dataset.clients, _MAX_CLIENTS)
    task = dataset.task
    strata = _short(dataset.strata, 24 if task.has_classes else 48)
    height = min(2.4 + 0.22 * len(shown), 9) + 2 * (max(map(len, strata)) > 25)
    figure = Figure(figsize=(9, height), layout="constrained")
    which = f"{len(shown)} of " * (len(shown) < len(clients)) + f"{len(clients):,} clients"
    if not task.has_labels:
        grid = sizes = figure.subplots()
        grid.set_ylim(len(shown) - 0.5, -0.5)
        figure.suptitle(f"Sizes of {which}")
    else:
        grid, sizes = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
        figure.suptitle(f"Labels of {which} (skew {label_skew(clients):.2f})")
        shares = grid.imshow(
            mixes(shown), cmap="Blues", vmin=0, aspect="auto", interpolation="none"
        )
        figure.colorbar(shares, ax=sizes, format="{x:.0%}", label="share of the client's examples")
        _name_columns(grid, strata, task.strata_title)
    sizes.barh(range(len(shown)), [client["examples"] for client in shown], 0.8, color="grey")
    sizes.set_xlabel("examples")

    roles = {role: len(list(group)) for role, group in itertools.groupby(c["role"] for c in shown)}
    ends = np.cumsum(list(roles.values())) - 0.5
    for end in ends[:-1]:
        grid.axhline(end, color="black", linewidth=0.6)
    if len(shown) <= _MAX_NAMES:
        ids = _short([client["id"] for client in shown])
        names = [f"{name} ({client['role']})" for name, client in zip(ids, shown, strict=True)]
        grid.set_yticks(range(len(shown)), names, parse_math=False)
    else:
        grid.set_yticks(ends - np.array(list(roles.values())) / 2, list(roles))
    for axes in (grid, sizes):
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with folders.new_file(path) as draft:
        figure.savefig(draft, format=suffix[1:], dpi=110)


def _name_columns(grid: Axes, names: list[str], title: str) -> None:
    if len(names) > _MAX_NAMES:
        grid.set_xlabel("class number")
        return
    grid.set_xticks(
        range(len(names)), names, parse_math=False, rotation=40, ha="right", rotation_mode="anchor"
    )
    grid.set_xlabel(printable(title), parse_math=False)


def _short(names: Sequence[str], length: int = 24) -> list[str]:
    return [printable(name)[:length] + "…" * (len(name) > length) for name in names]
