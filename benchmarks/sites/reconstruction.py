"""Tries the known reconstructions on one site's update: the figures of docs/sites.md.

    python benchmarks/sites/reconstruction.py heart_disease.csv --label disease --drop hospital

The input is a table of numbers, or an .npz with `x_train` and `y_train`. The model is the `mlp`,
written in NumPy. The attacker knows the weights, the number of rows and their labels, and has
other rows of the same population.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from pyarrow import csv

UNITS, BATCH, RATE = 200, 32, 0.05
Model = list[np.ndarray]  # a kernel and a bias for each layer


def read(path: Path, label: str, dropped: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows, encoded as fedweave encodes them, and their one-hot labels."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            x, y = arrays["x_train"][:10_000], arrays["y_train"][:10_000]
        x = x.reshape(len(x), -1) / 255 - 0.5
    else:
        table = csv.read_csv(path)
        y, columns = table[label].to_numpy(), table.drop([label, *dropped]).columns
        x = np.stack([column.to_numpy() for column in columns], axis=1).astype(float)
        flags = np.isnan(x)[:, np.isnan(x).any(axis=0)]
        x = np.hstack([np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0)), flags])
    return np.float32(x), np.float32(y[:, None] == np.unique(y))


def new_model(widths: list[int], random: np.random.Generator) -> Model:
    model = []
    for shape in itertools.pairwise(widths):
        model += [random.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape)), np.zeros(shape[1])]
    return [*map(np.float32, model)]


def errors(model: Model, x: np.ndarray, y: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns each layer's input, and each row's gradient with respect to that layer's output."""
    inputs = [x]
    for kernel, bias in zip(model[:-2:2], model[1:-2:2], strict=True):
        inputs.append(np.maximum(inputs[-1] @ kernel + bias, 0))
    logits = inputs[-1] @ model[-2] + model[-1]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    backward = [odds / odds.sum(axis=1, keepdims=True) - y]
    for kernel, hidden in zip(model[:1:-1][1::2], inputs[:0:-1], strict=True):
        backward.insert(0, (backward[0] @ kernel.T) * (hidden > 0))
    return inputs, backward


def update_of(model: Model, x: np.ndarray, y: np.ndarray, batch: int = BATCH) -> Model:
    """Trains for one epoch, in the rows' order."""
    trained = model
    for start in range(0, len(x), batch):
        inputs, backward = errors(trained, x[start : start + batch], y[start : start + batch])
        pairs = zip(inputs, backward, strict=True)
        gradients = [part for rows, error in pairs for part in (rows.T @ error, error.sum(0))]
        trained = [w - RATE / len(inputs[0]) * g for w, g in zip(trained, gradients, strict=True)]
    return [after - before for after, before in zip(trained, model, strict=True)]


def by_ratios(update: Model) -> np.ndarray:
    """Divides each unit's kernel update by its bias's (Phong et al. 2018)."""
    moved = update[1] != 0
    return (update[0][:, moved] / update[1][moved]).T


def with_ones(x: np.ndarray) -> np.ndarray:
    return np.hstack([x, np.ones((len(x), 1), x.dtype)])


def precision(rows: np.ndarray, floor: float) -> np.ndarray:
    moments = rows.T @ rows / len(rows)
    ridge = floor * np.trace(moments) / len(moments) * np.eye(len(moments))
    return np.float32(np.linalg.inv(moments + ridge))


def by_matching(model, update, labels, known, steps=600, rate=0.1, t0=0.3, t1=0.05, fu=.03, fx=0, noise=0., second=1., rr=.1, seed=0, sharp=1., tie=0., over=1):
    random = np.random.default_rng(seed)
    x_known, y_known = known
    middle = [w + u / 2 for w, u in zip(model, update, strict=True)]
    first, last = np.vstack(middle[:2]), middle[2]
    count = len(labels)
    scale = np.float32(-count / RATE / np.ceil(count / BATCH))
    wanted, wanted_last = np.vstack(update[:2]) * scale, update[2] * scale
    (_, hidden), (backward, out) = errors(middle, x_known, y_known)
    by_unit, by_hidden = precision(backward, fu), precision(hidden, fu) / np.mean(out**2)
    spread = (x_known @ first[:-1]).std(0)
    width = np.sqrt(x_known.var(0).mean())
    x = x_known.mean(0) + 0.3 * (x_known[:count] - x_known.mean(0))
    r = np.float32(out.std() * np.sqrt(labels.shape[1]) * (labels.mean(0) * 0 + 1 / labels.shape[1] - labels))
    x = x_known.mean(0) + 0.5 * (x_known[:int(count*over)] - x_known.mean(0)); r = np.resize(r, (len(x), r.shape[1])) / np.float32(over)
    values, mom, var = [x, r], [0, 0], [0, 0]
    for step in range(1, steps + 1):
        x, r = values
        f = step / steps
        rows = with_ones(x)
        z, b = rows @ first, r @ last.T
        t = spread * np.float32(t0 * (t1 / t0) ** f)
        soft = 0.5 + 0.5 * np.tanh(z / t)
        gate = soft if sharp == 1 else 0.5 + 0.5 * np.tanh(z * (sharp / t))
        a, h = gate * b, np.maximum(z, 0)
        if 0:
            if step == 1: white = wanted @ by_unit
            aw = a @ by_unit
            d_rows, d_a = (aw @ a.T) @ rows - a @ white.T, (rows @ rows.T) @ aw - rows @ white
        else:
            if step == 1: by_col = precision(with_ones(x_known), fx) * np.float32(width**2) if fx else None
            e = rows.T @ (a @ by_unit) - (white if step > 1 else (white := wanted @ by_unit))
            if fx: e = by_col @ e
            d_rows, d_a = a @ e.T, rows @ e
        e2 = by_hidden @ (h.T @ r - wanted_last) * np.float32(second * width**2)
        d_z = d_a * b * soft * (1 - soft) * 2 / t + (r @ e2.T) * soft
        grads = [(d_rows + d_z @ first.T)[:, :-1], (d_a * gate) @ last + h @ e2]
        for i, (g, lr) in enumerate(zip(grads, (rate * width, rr * out.std() * 2))):
            mom[i] = 0.9 * mom[i] + 0.1 * g
            var[i] = 0.99 * var[i] + 0.01 * (g * g).mean(1, keepdims=True)
            values[i] = values[i] - np.float32(lr * min(1, 3 * (1 - f) + .01)) * mom[i] / (np.sqrt(var[i] / (1 - 0.99**step)) + 1e-12)
        if tie: values[1] += np.float32(tie) * (errors(middle, x, labels)[1][1] - values[1])
        if noise: values[0] += np.float32(noise * width * (1 - f)) * random.standard_normal(x.shape, np.float32)
        values[0] = np.clip(values[0], *lim) if step > 1 else values[0]
        if step == 1: lim = x_known.min(0), x_known.max(0)
    return values[0]


def distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    squares = (rows**2).sum(1)[:, None] - 2 * rows @ others.T + (others**2).sum(1)
    return np.sqrt(np.maximum(squares, 0))


def is_read(rows: np.ndarray, guesses: np.ndarray, strangers: np.ndarray) -> np.ndarray:
    """Marks the rows that a guess is twice as near to as the nearest stranger's row is."""
    nearest = distances(rows, guesses).min(axis=1, initial=np.inf)
    return nearest < distances(rows, strangers).min(axis=1) / 2
