import tomllib

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from keras_models.base.errors import InputError
from pipelines.cli.main import main
from pipelines.options.registry import load_method
from support import files, methods, models, processes

EXAMPLE = processes.ROOT / "examples" / "own_method"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """As pip would leave the example."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    (info := tmp_path / "fedrs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: fedrs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nfedrs = {points['fedrs']}\nlost = no:No\n")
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


def test_it_trains_with_its_own_flag_and_logs_each_round_once(installed, clinics, tmp_path):
    line = f"train {clinics} --out {tmp_path}/run --method fedrs --damping 0 --pretrain_steps 0"
    assert [main(f"{line} --resume --rounds {rounds}".split()) for rounds in (2, 3)] == [0, 0]
    logged = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss")
    rows = files.read_csv(tmp_path / "run" / "metrics.csv")[1:]
    assert [(one.step, one.value) for one in logged] == [
        (int(row["round"]), float(row["loss"])) for row in rows
    ]
