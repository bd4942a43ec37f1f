"""Small generated inputs for survival, signals, forecasts and masks, and how each is read."""

import numpy as np

READING = {
    "survival": {"task": "survival", "label": "days,died", "client_column": "client"},
    "signals": {"client_column": "client"},
    "forecast": {
        "task": "forecast",
        "label": "load",
        "client_column": "client",
        "time_column": "day",
        "horizon": 3,
        "history": 7,
    },
    "masks": {"client_column": "client"},
}


def _clients(rows, seed):
    return np.array([f"{seed}-{row % 4}" for row in range(rows)])


def survival(seed=0, rows=600):
    random = np.random.default_rng(seed)
    age, dose = random.normal(size=(2, rows)).round(3)
    death, end = random.exponential(100 * np.exp(-age)), random.uniform(20, 300, rows)
    days, died = np.ceil(np.minimum(death, end)), (death <= end).astype(int)
    cells = zip(_clients(rows, seed), age, dose, days, died, strict=True)
    return [["client", "age", "dose", "days", "died"], *map(list, cells)]


def signals(seed=0, rows=400):
    """The class says which channel is louder. The channels have different units."""
    random = np.random.default_rng(seed)
    y = random.integers(2, size=rows)
    x = random.normal(size=(rows, 12, 2)) * (1 + 3 * np.eye(2)[y])[:, None]
    return {"x": x * [1, 500] + [0, 9000], "y": y, "client": _clients(rows, seed)}


def forecast(seed=0, days=150):
    random, rows = np.random.default_rng(seed), [["client", "day", "load"]]
    for client in range(4):
        loads = (client + 1) * (10 + 4 * (np.arange(days) % 7 > 4) + random.normal(size=days))
        rows += [[f"{seed}-{client}", day, load] for day, load in enumerate(loads.round(2))]
    return rows


def masks(seed=0, rows=200):
    random = np.random.default_rng(seed)
    y = (random.random((rows, 6, 5)) < 0.3).astype(np.uint8)
    x = (y * 120 + random.integers(130, size=y.shape)).astype(np.uint8)
    return {"x": x[..., None], "y": y, "client": _clients(rows, seed)}


ROWS = {"survival": survival, "signals": signals, "forecast": forecast, "masks": masks}
