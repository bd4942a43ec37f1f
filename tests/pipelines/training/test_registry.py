import tomllib

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipelines
from keras_models.base.errors import InputError
from pipelines.cli.main import main
from pipelines.options.registry import load_method
from pipelines.runs.run import Run
from support import files, methods, models, processes, sites
from tfx_artifacts.store import arrays

EXAMPLE = processes.ROOT / "examples" / "own_method"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """As pip would leave the example."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    lines = [f"{name} = {target}" for name, target in points.items()]
    (info := tmp_path / "fedrs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: fedrs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines, "lost = no:No"]))
    for folder in (tmp_path, EXAMPLE):
        monkeypatch.syspath_prepend(folder)


def test_the_example_method_agrees_with_numpy(installed):
    method, (x, y) = methods.build("fedrs", damping=0.25), methods.DATA[3]
    before = method.initialize()
    after, _ = methods.run_round(method, before, [3])
    scale = np.where(np.arange(3) == y[0], 1, 0.25)
    expected = methods.descend(
        lambda w: models.cross_entropy(y, scale * models.logits(w, x)), before.model.trainable
    )
    models.assert_close(after.model.trainable, expected)
    with pytest.raises(InputError, match="Can't load lost"):
        load_method("lost")


def test_the_example_round_agrees_with_numpy(installed):
    method = methods.build("fednova", local={"batch_size": 8})
    # A client's rows are all alike, so that their order does not matter.
    data = [[np.repeat(part, size, axis=0) for part in models.rows(1, size)] for size in (4, 20)]
    before = method.initialize()
    cohort = [method.process.client(rows, id=number) for number, rows in enumerate(data)]
    after, _ = method.process.next(before, cohort)
    start, terms = before.model.trainable, []
    for (x, y), steps in zip(data, (1, 3), strict=True):
        end = methods.descend(
            lambda w, x=x, y=y: models.cross_entropy(y, models.logits(w, x)), start, steps
        )
        share = (4 * 1 + 20 * 3) / 24 * len(y) / 24 / steps
        terms += [(share, end), (-share, start)]
    models.assert_close(after.model.trainable, models.combine((1, start), *terms))


def test_a_round_of_ones_own_resumes_at_sites_under_a_secure_sum(installed, tmp_path):
    header, *rows = (row[1:] for row in files.clinic_rows(240))
    tables = {site: [header, *rows[number::3]] for number, site in enumerate("abc")}
    options = sites.SMALL | {"method": "fednova", "secure_sum": True, "batch_size": 16}
    with sites.Federation(tmp_path, tables, label="outcome") as network:
        whole = pipelines.train(network.kit, tmp_path / "whole", **options)
        pipelines.train(network.kit, tmp_path / "parts", **options | {"rounds": 1})
        resumed = pipelines.train(network.kit, tmp_path / "parts", resume=True, rounds=2)
    steps = [row["local_steps"] for row in files.read_csv(tmp_path / "parts" / "metrics.csv")]
    assert int(steps[1]) == int(steps[2]) > 3
    weights = [
        arrays.load_named(Run(tmp_path / name).last_checkpoint().state_file)
        for name in ("whole", "parts")
    ]
    models.assert_close(*weights)
    assert resumed["accuracy"] == whole["accuracy"] != whole["initial_accuracy"]


def test_it_trains_with_its_own_flag_and_logs_each_round_once(installed, clinics, tmp_path):
    line = f"train {clinics} --out {tmp_path}/run --method fedrs --damping 0 --pretrain_steps 0"
    assert [main(f"{line} --resume --rounds {rounds}".split()) for rounds in (2, 3)] == [0, 0]
    logged = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss")
    rows = files.read_csv(tmp_path / "run" / "metrics.csv")[1:]
    assert [(event.step, event.value) for event in logged] == [
        (int(row["round"]), float(row["loss"])) for row in rows
    ]
