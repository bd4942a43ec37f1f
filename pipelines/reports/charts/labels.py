"""A heat map of clients against labels, beside the clients' sizes."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from keras_models.base.errors import InputError, check_choice
from pipelines.reports.label_mixes import Client, label_skew, mixes, spread
from pipelines.reports.text.terminal import printable
from tfx_artifacts.store import folders

_MAX_CLIENTS, _MAX_NAMES = 300, 40


def draw_labels(clients: Sequence[Client], classes: Sequence[str], path: Path) -> None:
    suffix = check_choice("ending of --picture:", path.suffix.lower(), (".png", ".svg", ".pdf"))
    if path.exists():
        raise InputError(f"{path} exists. Choose another file for --picture, or remove it.")
    shown = spread(clients, _MAX_CLIENTS)
    figure = Figure(figsize=(9, min(2.4 + 0.22 * len(shown), 9)), layout="constrained")
    grid, sizes = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    some = f"{len(shown)} of " * (len(shown) < len(clients))
    figure.suptitle(f"Labels of {some}{len(clients):,} clients (skew {label_skew(clients):.2f})")

    shares = grid.imshow(mixes(shown), cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    figure.colorbar(shares, ax=sizes, format="{x:.0%}", label="share of the client's examples")
    if len(classes) <= _MAX_NAMES:
        slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        grid.set_xticks(range(len(classes)), _short(classes), parse_math=False, **slanted)
    else:
        grid.set_xlabel("class number")
    sizes.barh(range(len(shown)), [client["examples"] for client in shown], 0.8, color="grey")
    sizes.set_xlabel("examples")

    roles = {role: len(list(own)) for role, own in itertools.groupby(c["role"] for c in shown)}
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


def _short(names: Sequence[str]) -> list[str]:
    return [printable(name)[:24] for name in names]
