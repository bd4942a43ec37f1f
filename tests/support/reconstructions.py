"""The known ways to work rows out of a dense network's update, in NumPy.

A model and an update are lists with a kernel and a bias for each layer. Each `by_` function
returns guesses, with a row for each. benchmarks/sites/reconstruction.py uses them too.
"""

import itertools

import numpy as np

BATCH, RATE = 32, 0.05
_MAX_GUESSES, _MAX_SPARSE_ROWS = 280, 12


def new_model(widths, random):
    model = []
    for shape in itertools.pairwise(widths):
        model += [random.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape)), np.zeros(shape[1])]
    return [*map(np.float32, model)]


def errors(model, x, y):
    """Returns each layer's input, and each row's gradient with respect to that layer's output."""
    inputs = [x]
    for kernel, bias in zip(model[:-2:2], model[1:-2:2], strict=True):
        inputs.append(np.maximum(inputs[-1] @ kernel + bias, 0))
    logits = inputs[-1] @ model[-2] + model[-1]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    backward = [odds / odds.sum(axis=1, keepdims=True) - y]
    for kernel, hidden in zip(model[2::2][::-1], inputs[:0:-1], strict=True):
        backward.insert(0, (backward[0] @ kernel.T) * (hidden > 0))
    return inputs, backward


def update_of(model, x, y, batch=BATCH):
    """Trains on one-hot `y` for one epoch, in the rows' order and in equally large batches."""
    trained = model
    for rows in np.array_split(np.arange(len(x)), -(-len(x) // batch)):
        pairs = zip(*errors(trained, x[rows], y[rows]), strict=True)
        gradients = [part for given, error in pairs for part in (given.T @ error, error.sum(0))]
        trained = [w - RATE / len(rows) * g for w, g in zip(trained, gradients, strict=True)]
    return [after - before for after, before in zip(trained, model, strict=True)]


def by_ratios(kernel, bias):
    """Divides each unit's update by its bias's (Phong et al. 2018). For a linear model that gives
    a weighted mean of each class."""
    return (kernel[:, bias != 0] / bias[bias != 0]).T


def by_inversion(features, kernel, bias):
    """Solves for the inputs that give these outputs of a ReLU layer, from its active units."""
    solved = [
        np.linalg.lstsq(kernel[:, active].T, (row - bias)[active])[0]
        for row in features
        if (active := row > 1e-4 * np.abs(row).max()).any()
    ]
    return np.reshape(solved, (-1, len(kernel)))


def by_main_direction(kernel, bias):
    """Takes the update's first singular vector, which averages noise away."""
    first = np.linalg.svd(np.vstack([kernel, bias]), full_matrices=False)[0][:, :1]
    return by_ratios(first[:-1], first[-1])


def by_sparsity(kernel, bias, count, tries=4000):
    """Follows SPEAR (Dimitrov et al. 2024): an update of few rows has a low rank, and each row
    leaves about half of the units alone. Its cost doubles with each row."""
    none = np.zeros((0, len(kernel)))
    if not 1 < count <= min(_MAX_SPARSE_ROWS, len(kernel) + 1) or np.count_nonzero(bias) < count:
        return none
    left, sizes, right = np.linalg.svd(np.vstack([kernel, bias])[:, bias != 0], False)
    left, right = left[:, :count] * sizes[:count], np.float64(right[:count])
    picks = np.random.default_rng(0).random((tries, right.shape[1])).argsort(axis=1)[:, : count - 1]
    normals = np.linalg.svd(right.T[picks])[2][:, -1]
    zeros = np.sum(np.abs(normals @ right) < 1e-4, axis=1)
    chosen = []
    for normal in normals[np.argsort(-zeros)[: np.sum(zeros > 2 * count)]]:
        if np.linalg.matrix_rank([*chosen, normal], 0.02) > len(chosen):
            chosen.append(normal)
    if len(chosen) < count:
        return none
    rows = left @ np.linalg.inv(chosen)
    return by_ratios(rows[:-1], rows[-1])


def by_matching(model, update, labels, known, noise=0.0, steps=600, batch=BATCH):
    """Searches for rows whose gradients add up to the update (Zhu et al. 2019), for a model with
    one hidden layer.

    It takes the gradients halfway along the update (Zhu et al. 2023), lets them pass through the
    ReLUs' switches, and whitens the mismatch. `known` has other rows and labels of the population,
    and `noise` is the level that the attacker expects.
    """
    middle = [weight + change / 2 for weight, change in zip(model, update, strict=True)]
    first, last = np.vstack(middle[:2]), middle[2]
    scale = np.float32(-len(labels) / RATE / np.ceil(len(labels) / batch))
    (public, hidden), (at_hidden, at_output) = errors(middle, *known)
    width, size, floor = np.sqrt(public.var(axis=0).mean()), at_output.std(), 0.1 + noise**2
    by_unit, by_hidden = _precision(at_hidden, floor), _precision(hidden, floor)
    by_column = None if noise > 0.2 else _precision(_with_ones(public), 0.3) * width**2
    wanted, wanted_last = np.vstack(update[:2]) * scale @ by_unit, update[2] * scale
    spread, limits = (public @ first[:-1]).std(axis=0) + 1e-6, (public.min(0), public.max(0))
    count = min(len(labels) * 5 // 4, _MAX_GUESSES, len(public))
    x = (public.mean(axis=0) + public[:count]) / 2
    classes = labels.shape[1]
    residuals = np.resize(0.8 * size * classes**0.5 * (1 / classes - labels), (count, classes))
    move_rows, move_residuals = _Adam(), _Adam()
    for step in range(steps):
        rows, heat = _with_ones(x), spread * 0.6 * 0.5 ** (step / steps)
        sums, pulls = rows @ first, residuals @ last.T
        soft, switch = (0.5 + 0.5 * np.tanh(sums * (sharp / heat)) for sharp in (1, 20))
        parts, features = switch * pulls, np.maximum(sums, 0)
        gap = rows.T @ (parts @ by_unit) - wanted
        gap = gap if by_column is None else by_column @ gap
        last_gap = by_hidden @ (features.T @ residuals - wanted_last) * (width / size) ** 2
        at_parts = rows @ gap
        at_sums = soft * (at_parts * pulls * (1 - soft) * 2 / heat + residuals @ last_gap.T)
        rate = 0.2 * min(1, 3 * (1 - step / steps))
        x = x - rate * width * move_rows((parts @ gap.T + at_sums @ first.T)[:, :-1])
        x = np.clip(x, *limits)
        residuals -= rate * size * move_residuals((at_parts * switch) @ last + features @ last_gap)
    return x


class _Adam:
    """Turns gradients into steps, with one scale for each row."""

    mean = square = steps = 0

    def __call__(self, gradient):
        self.steps += 1
        self.mean = 0.9 * self.mean + 0.1 * gradient
        self.square = 0.99 * self.square + 0.01 * np.mean(gradient**2, axis=1, keepdims=True)
        return self.mean / (np.sqrt(self.square / (1 - 0.99**self.steps)) + 1e-12)


def _with_ones(x):
    return np.hstack([x, np.ones((len(x), 1), x.dtype)])


def _precision(rows, floor):
    moments = rows.T @ rows / len(rows)
    return np.float32(
        np.linalg.inv(moments + floor * moments.diagonal().mean() * np.eye(len(moments)))
    )


def distances(rows, others):
    rows, others = np.float64(rows), np.float64(others)
    squares = np.sum(rows**2, axis=1)[:, None] - 2 * rows @ others.T + np.sum(others**2, axis=1)
    return np.sqrt(np.maximum(squares, 0))


def is_read(rows, guesses, strangers):
    """Marks the rows that a guess is twice as near to as any stranger's row is."""
    nearest = distances(rows, guesses).min(axis=1, initial=np.inf)
    return nearest < distances(rows, strangers).min(axis=1) / 2
