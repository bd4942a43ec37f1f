"""A task is one file and one line, and no code outside the tasks asks which task it has."""

import ast
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import mean_poisson_deviance

import pipelines
from keras_models.tasks import registry
from support import files, processes

PACKAGES = ("keras_models", "tff_algos", "tfx_artifacts", "pipelines")
# The migration states what older releases stored, which no later task changes.
MAY_NAME_A_TASK = ("keras_models/tasks/", "tfx_artifacts/store/upgrade")


@pytest.fixture
def poisson(monkeypatch):
    monkeypatch.syspath_prepend(processes.ROOT / "examples")
    registry.register("poisson_task:Poisson")
    yield
    del registry.TASKS["poisson"], registry.METRICS["deviance"]


def test_a_new_task_is_partitioned_trained_exported_and_predicted(poisson, random, tmp_path):
    sites, age = np.arange(600) % 12, random.normal(size=600)
    visits = random.poisson(np.exp(1 + 0.8 * age))
    rows = [["site", "age", "visits"], *zip(sites, age, visits, strict=True), [0, 0.0, -1]]
    file = files.write_csv(tmp_path / "in.csv", rows)
    options = {"task": "poisson", "label": "visits", "client_column": "site"}
    with pytest.raises(pipelines.InputError, match="line 602: a count must be a whole number"):
        pipelines.partition(file, tmp_path / "data", **options)
    data = pipelines.partition(file, tmp_path / "data", max_rejects=1, **options)

    training = {"method": "fedavg", "model": "linear", "rounds": 30, "pretrain_steps": 0}
    summary = pipelines.train(data, tmp_path / "run", **training)
    assert summary["task"] == "poisson"
    assert summary["deviance"] < summary["trivial"]["deviance"] / 2
    assert "deviance, always the mean" in pipelines.report(tmp_path / "run").read_text()

    model = pipelines.export(tmp_path / "run", tmp_path / "model")
    answers = files.read_csv(pipelines.predict(model, file, tmp_path / "out.csv"))
    predicted = np.array([float(row["prediction"]) for row in answers[:600]])
    assert summary["deviance_by_client"]
    for site, deviance in summary["deviance_by_client"].items():
        held = sites == int(site)
        assert deviance == pytest.approx(mean_poisson_deviance(visits[held], predicted[held]), 1e-4)
    assert pipelines.bless(model, data)["blessed"]


def mentions_of_tasks(source):
    """Lists the lines that hold a task's name as a string, or use its class or its module."""
    names = {*registry.TASKS, *(kind.upper() for kind in registry.TASKS)}
    for task in registry.TASKS.values():
        names |= {task.__name__, task.__module__}
    lines = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(str(name)) | ast.Name(name) | ast.Attribute(attr=name):
                pass
            case ast.alias(name) | ast.ImportFrom(module=name):
                pass
            case _:
                continue
        lines += [node.lineno] * (name in names)
    return sorted(set(lines))


def test_the_search_finds_each_way_of_naming_a_task():
    source = (
        "from keras_models.tasks.regression import anything\n"
        "a = task.kind == 'multilabel'\n"
        "b = isinstance(task, tasks.NextToken)\n"
        "c = kind != CLASSIFICATION\n"
        "d = task.has_classes\n"
    )
    assert mentions_of_tasks(source) == [1, 2, 3, 4]


def test_no_source_file_outside_the_tasks_names_one():
    paths = (path for package in PACKAGES for path in (processes.ROOT / package).rglob("*.py"))
    sources = {path.relative_to(processes.ROOT).as_posix(): path.read_text() for path in paths}
    mentions = [
        f"{name}:{line}"
        for name, source in sorted(sources.items())
        if not name.startswith(MAY_NAME_A_TASK)
        for line in mentions_of_tasks(source)
    ]
    assert not mentions, "Ask the task a question instead: see docs/extending.md."


def test_the_tasks_import_neither_tensorflow_nor_numpy():
    code = (
        "import sys, keras_models.tasks.registry;"
        "print(*sorted({'keras', 'numpy', 'tensorflow'} & sys.modules.keys()))"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=processes.ROOT, text=True)
    assert imported.split() == []
