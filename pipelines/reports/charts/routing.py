"""The demo's picture: some images of each client, beside the experts that its rows went to."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure


class RoutedClient(NamedTuple):
    name: str
    rows_by_expert: Sequence[int]
    samples: np.ndarray  # a few of its images, [n, height, width, 1]


def draw_routing(clients: Sequence[RoutedClient], experts: Sequence[str], path: Path) -> None:
    counts = np.array([client.rows_by_expert for client in clients])
    shares = counts / counts.sum(axis=1, keepdims=True)
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(clients)), layout="constrained")
    samples, grid = figure.subplots(1, 2, sharey=True, width_ratios=[1, 2.2])
    figure.suptitle("Which expert each unseen client chose, without labels")

    for row, client in enumerate(clients):
        for column, image in enumerate(client.samples):
            extent = (column - 0.44, column + 0.44, row + 0.44, row - 0.44)
            samples.imshow(
                image[..., 0], cmap="gray_r", vmin=0, vmax=255, extent=extent, aspect="auto"
            )
    samples.set_xlim(-0.5, max(len(client.samples) for client in clients) - 0.5)
    samples.set(xticks=[], xlabel="some of its images")
    samples.set_yticks(range(len(clients)), [client.name for client in clients], parse_math=False)

    grid.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        if share:
            colour = "white" if share > 0.55 else "black"
            grid.text(column, row, f"{share:.0%}", ha="center", va="center", color=colour)
    grid.set_xticks(range(len(experts)), experts, fontsize=9)
    grid.set_xlabel("share of its rows, by expert (and what that expert's anchor sees)")
    for axes in (samples, grid):
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
