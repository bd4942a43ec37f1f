"""`--init` keeps what a model's weights mean, on data that has changed."""

import numpy as np
import pytest

import pipelines
from pipelines.runs.run import Run
from support import files
from support.partitioning import partition, sides_of, write_columns

FLAGS = {"client_column": "site", "server_share": 0, "label": "y"}
STILL = {"method": "fedavg", "rounds": 1, "learning_rate": 1e-12}


def month(seed, rows=400, scans=(0.7, 0.3), age=50):
    random = np.random.default_rng(seed)
    table = {"site": random.choice([*"ab"], rows), "age": random.normal(age, 9, rows).round(1)}
    table["scan"] = random.choice(["normal", "spot"], rows, p=scans)
    table["lab"] = random.lognormal(0, 0.3, rows).round(3)
    is_ill = (table["scan"] == "spot") ^ (random.uniform(size=rows) < 0.1)
    return table | {"y": np.where(is_ill, "ill", "well")}


def dataset(folder, name, table, **flags):
    return partition(write_columns(folder / f"{name}.csv", table), **FLAGS | flags)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = dataset(folder, "m1", month(0))
    pipelines.train(
        data.path, folder / "run", method="fedavg", model="mlp-8", rounds=15, learning_rate=0.4
    )
    return folder / "run"


def answers(run, file, out):
    model = pipelines.export(run, out)
    return files.read_csv(pipelines.predict(model, file, out / "p.csv", probabilities=True))


@pytest.fixture
def lone_expert(first, tmp_path):
    """What `train` gives without flags. Its first layer has several rows for each column."""
    options = {"method": "ddome", "experts": 1, "model": "table-3-8", "learning_rate": 0.4}
    pipelines.train(Run(first).dataset().path, tmp_path / "lone", rounds=15, **options)
    return tmp_path / "lone"


@pytest.mark.parametrize("earlier", ["first", "lone_expert"])
def test_a_model_keeps_its_answers_beside_new_columns_categories_and_classes(
    earlier, request, tmp_path
):
    first = request.getfixturevalue(earlier)
    table = month(1, scans=(0.3, 0.7), age=56)
    table["scan"] = np.where(np.arange(400) < 40, "mass", table["scan"])
    table["y"] = np.where(np.arange(400) % 9, table["y"], "dead")
    table["age"] = np.where(np.arange(400) % 7, table["age"], np.nan)
    table = {"bmi": np.arange(400) % 13 + 20.5} | dict(reversed(table.items()))
    pipelines.train(dataset(tmp_path, "m2", table).path, tmp_path / "run", init=first, **STILL)

    file = write_columns(tmp_path / "new.csv", month(2, 30) | {"bmi": [25] * 30})
    before, after = (
        answers(first, file, tmp_path / "a"),
        answers(tmp_path / "run", file, tmp_path / "b"),
    )
    assert [row["label"] for row in after] == [row["label"] for row in before]
    odds = [
        [float(r["probability_ill"]) / float(r["probability_well"]) for r in rows]
        for rows in (before, after)
    ]
    np.testing.assert_allclose(*odds, rtol=1e-4)
    manifest = Run(tmp_path / "run").manifest
    assert manifest["classes"] == ["ill", "well", "dead"]
    assert manifest["features"][1]["vocabulary"] == ["normal", "spot", "mass"]
    scores = pipelines.evaluate(tmp_path / "run")
    assert scores["recall_by_class"]["dead"] == 0 and scores["recall_by_class"]["ill"] > 0.7


def test_an_exported_keras_file_keeps_its_meaning_or_is_refused(first, tmp_path):
    file, table = pipelines.export(first, tmp_path / "model.keras"), month(1, scans=(0.3, 0.7))
    scores = pipelines.train(
        dataset(tmp_path, "m2", table).path, tmp_path / "a", init=file, **STILL
    )
    assert scores["accuracy"] > 0.8
    table["scan"] = np.where(np.arange(400) < 40, "mass", table["scan"])
    with pytest.raises(pipelines.InputError, match=r"fixed shape.*Pass the run"):
        pipelines.train(dataset(tmp_path, "m3", table).path, tmp_path / "b", init=file, **STILL)


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_targets_keep_their_names_and_scales(task, tmp_path):
    def table(seed, shift):
        cells = month(seed)
        if task == "regression":
            return cells | {"y": (cells["age"] * cells["lab"] + shift).round(2)}
        names = np.where(cells["age"] > 50, "old|", "young|") + cells["y"]
        return cells | {"y": np.where(cells["y"] == "well", "asthma", names) if shift else names}

    data = [dataset(tmp_path, f"m{n}", table(n, 30 * n), task=task, drop="scan") for n in (0, 1)]
    pipelines.train(data[0].path, tmp_path / "0", method="fedavg", model="linear", rounds=3)
    pipelines.train(data[1].path, tmp_path / "1", init=tmp_path / "0", **STILL)
    file = write_columns(tmp_path / "new.csv", month(2, 5))
    outputs = [
        files.read_csv(
            pipelines.predict(
                model, file, model.parent / "p.csv", probabilities=task != "regression"
            )
        )
        for model in (pipelines.export(tmp_path / n, tmp_path / f"model{n}") for n in "01")
    ]
    for name in ["prediction"] if task == "regression" else ["probability_ill", "probability_well"]:
        np.testing.assert_allclose(*([float(r[name]) for r in rows] for rows in outputs), rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({}, {"drop": "lab"}, "reads lab, which .* has not as a feature"),
        ({"lab": lambda x: x * 88.4}, {}, "'lab' in another unit"),
        (
            {"lab": lambda x: np.where(x > 1, "high", "low")},
            {},
            "as numbers, and this dataset as categories",
        ),
        ({"scan": lambda x: [cell[0] for cell in x]}, {}, "'scan' in another coding"),
        ({"age": lambda x: x + 1900}, {}, "'age' was near"),
    ],
)
def test_what_can_not_be_carried_over_is_refused(change, flags, message, first, tmp_path):
    table = month(1)
    data = dataset(tmp_path, "m2", table | {k: f(table[k]) for k, f in change.items()}, **flags)
    with pytest.raises(pipelines.InputError, match=message):
        pipelines.train(data.path, tmp_path / "run", init=first, **STILL)
    assert not (tmp_path / "run").exists()


def test_rows_that_another_seed_puts_in_the_test_are_left_out_if_they_trained(first, tmp_path):
    trained, _ = sides_of(Run(first).dataset())
    data = dataset(tmp_path, "again", month(0), seed=1)
    summary = pipelines.train(data.path, tmp_path / "run", init=first, **STILL)
    assert 0 < summary["examples"] == len(sides_of(data)[1] - trained) < 40
    assert "since --init trained on them" in summary["left_out"][0]
    resumed = pipelines.train(data.path, tmp_path / "run", resume=True, rounds=2)
    assert resumed["examples"] == summary["examples"]


@pytest.mark.parametrize(("left", "classes"), [("bcd", "abcd"), ("bd", "bd"), ("wxyz", "wxyz")])
def test_absent_classes_stay_unless_the_task_has_become_another(left, classes, tmp_path):
    def table(seed, names):
        cells = month(seed)
        place = np.searchsorted([44, 50, 56], cells["age"])
        kept = np.array([name in names or len(names) == 4 for name in "abcd"])[place]
        labels = np.array([*(names if len(names) == 4 else "abcd")])[place]
        return {name: column[kept] for name, column in (cells | {"y": labels}).items()}

    options = {"method": "fedavg", "model": "linear", "rounds": 20, "learning_rate": 1}
    pipelines.train(dataset(tmp_path, "1", table(0, "abcd")).path, tmp_path / "a", **options)
    data = dataset(tmp_path, "2", table(1, left)).path
    summary = pipelines.train(data, tmp_path / "b", init=tmp_path / "a", **STILL)
    assert [*summary["recall_by_class"]] == [*classes]
    assert (summary["accuracy"] > 0.75) == (left != "wxyz")
