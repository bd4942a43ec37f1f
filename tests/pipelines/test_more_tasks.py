"""Survival, signals, forecasts and masks, from a file or from real sites to a served model."""

import functools
import os

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

import pipelines
from keras_models.tasks.registry import METRICS
from pipelines.data.dataset import Dataset
from support import files, serving
from support.sites import Federation
from support.task_inputs import READING, ROWS, masks

MODELS = {
    "survival": "mlp-4",
    "signals": "filterbank-4-6",
    "forecast": "mlp-8",
    "masks": "unet-4-4-4",
}
METHODS = {
    "ddome": {"experts": 2, "trial_rounds": 0, "common_rounds": 1, "gate_width": 4},
    "takfl": {"prototypes": "a={0},b={0}", "distill_epochs": 1, "lambdas": "0.5,0.5"},
    "lss": {"pool_size": 2},
    "pfedmoe": {"architectures": "{0}", "gate_width": 4},
}
TURNS = {  # tracing all 16 pairs would take minutes
    "survival": ("ddome", "lss"),
    "signals": ("takfl", "pfedmoe"),
    "forecast": ("ddome", "takfl"),
    "masks": ("lss", "pfedmoe"),
}


@pytest.fixture(scope="module", params=[*ROWS])
def task(request, tmp_path_factory):
    """The task's name, its file and its dataset."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    file = files.write_rows(folder / "in", ROWS[name]())
    return name, file, pipelines.partition(file, folder / "data", **READING[name])


def beats_the_guess(summary):
    metric = summary["metric"]
    return METRICS[metric].sign * (summary[metric] - summary["trivial"][metric]) > 0.1


@pytest.mark.parametrize("turn", [0, 1])
def test_the_main_methods_learn(task, turn, tmp_path):
    name, _, data = task
    method = TURNS[name][turn]
    options = {
        k: v.format(MODELS[name]) if isinstance(v, str) else v for k, v in METHODS[method].items()
    }
    options |= {"model": MODELS[name], "rounds": 8, "pretrain_steps": 0, "local_epochs": 2}
    options |= {"optimizer": "adam", "learning_rate": 0.02}
    assert beats_the_guess(pipelines.train(data, tmp_path / "run", method=method, **options))


def test_a_resumed_runs_export_is_served_and_earns_the_reported_score(task, tmp_path):
    name, file, data = task
    options = {"method": "fedavg", "model": MODELS[name]}
    options |= {"model": "conv1d-8-8-8", "local_epochs": 4} if name == "signals" else {}
    pipelines.train(data, tmp_path / "run", rounds=5, pretrain_steps=0, **options)
    summary = pipelines.train(data, tmp_path / "run", rounds=20, resume=True)
    assert beats_the_guess(summary)
    model = pipelines.export(tmp_path / "run", tmp_path / "model")

    dataset = Dataset(data)
    inputs, y, *_ = dataset.read(*dataset.numbers("anchor", "train"), share="test")
    with serving.serving(model.parent) as client:
        served = client.predict(inputs={key: cells.tolist() for key, cells in inputs.items()})
    reported = summary["protocols"]["global_test"][summary["metric"]]
    assert SCORES[name](served["outputs"], y) == pytest.approx(reported, 1e-4)

    page = pipelines.report(tmp_path / "run").read_text()
    assert REPORTED[name] in page
    written = pipelines.predict(model, file, tmp_path / "out.csv")
    PREDICTED[name](files.read_csv(written), pipelines.predict(model, file), tmp_path)


def concordance(outputs, y):
    (times, events), risk = y.T, np.array(outputs["risk"])
    later = (times > times[:, None]) | ((times == times[:, None]) & (events == 0))
    return np.mean((risk[:, None] > risk)[later & (events[:, None] == 1)])


def has_falling_curves(rows, table, _):
    curves = np.array([values for name, values in table.items() if name.startswith("survival_")])
    assert curves.shape == (20, len(rows))
    assert (np.diff(curves, axis=0) < 0).all()


def has_a_label_for_each_row(rows, table, _):
    assert [row["label"] for row in rows] == table["label"].tolist()


def continues_each_series(rows, table, _):
    steps = [(row["client"], row["time"]) for row in rows]
    assert steps == [(f"0-{client}", str(day)) for client in range(4) for day in (150, 151, 152)]
    np.testing.assert_allclose(table["prediction"] / np.repeat([1, 2, 3, 4], 3), 11, atol=4)


def has_a_file_for_each_mask(rows, table, folder):
    assert (np.stack([Image.open(folder / row["mask"]) for row in rows]) == table["mask"]).all()
    again = functools.partial(
        pipelines.predict, folder / "model", masks(rows=3)["x"], folder / "out.csv"
    )
    again()
    assert len([*(folder / "out_masks").iterdir()]) == 3
    os.utime(folder / "out_masks" / "0.png", (2**32, 2**32))
    with pytest.raises(pipelines.InputError, match="was changed after it was predicted"):
        again()


SCORES = {
    "survival": concordance,
    "signals": lambda outputs, y: np.mean(outputs["class_id"] == y),
    "forecast": lambda outputs, y: np.sqrt(np.mean((outputs - y) ** 2)),
    "masks": lambda outputs, y: f1_score(y.ravel(), np.ravel(outputs["mask"])),
}
REPORTED = {
    "survival": "Kaplan-Meier",
    "signals": "conv1d",
    "forecast": "Repeating the last season",
    "masks": "Whoever gets this page sees it",
}
PREDICTED = {
    "survival": has_falling_curves,
    "signals": has_a_label_for_each_row,
    "forecast": continues_each_series,
    "masks": has_a_file_for_each_mask,
}


@pytest.mark.parametrize("name", ROWS)
def test_real_sites_learn_and_the_coordinator_keeps_no_sample(name, tmp_path):
    rows = {site: ROWS[name](seed) for seed, site in enumerate("abc")}
    with Federation(tmp_path, rows, group_column="row", **READING[name]) as sites:
        options = {"method": "fedavg", "model": MODELS[name], "rounds": 8, "learning_rate": 0.2}
        options |= {"model": "linear", "learning_rate": 1} if name == "masks" else {}
        assert beats_the_guess(pipelines.train(sites.kit, tmp_path / "run", **options))
    assert not (tmp_path / "run" / "sample.npz").exists()
    assert pipelines.report(tmp_path / "run").exists()
