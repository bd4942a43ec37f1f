import tomllib

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipelines
from keras_models.base.errors import InputError
from pipelines.cli.main import main
from pipelines.evaluation import summary
from pipelines.options.registry import load_method
from pipelines.runs.run import Run
from support import files, methods, models, processes, sites
from tff_algos import ClientOutput, Mean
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


def test_the_example_with_state_agrees_with_numpy_alone_and_in_blocks(installed, caplog):
    method, states = methods.build("feddyn", alpha=0.5), {}
    state, start = method.initialize(), method.initial_model().trainable
    h = gradient = models.combine((0, start))
    for _ in range(2):
        state, _ = methods.run_round(method, state, [1], states)
        # The round's one step starts where the quadratic term is flat.
        update = models.combine(
            (1, methods.descend(lambda w: methods.fit(w, 1), start)),
            (-1, start),
            (methods.RATE, gradient),
        )
        gradient = models.combine((1, gradient), (-0.5, update))
        h = models.combine((1, h), (-0.5 / len(methods.DATA), update))
        start = models.combine((1, start), (1, update), (-2, h))
    models.assert_close((state.model.trainable, state.optimizer, states[1]), (start, h, gradient))

    client = method.process.client(methods.DATA[1], id=1)
    alone = method.process.next(state, [client], [states[1]])
    with caplog.at_level("INFO", "fedweave"):
        in_blocks = method.process.next(state, [client] * 64, [states[1]] * 64)
    assert "train in blocks" in caplog.text
    models.assert_close(in_blocks.client_states[-1], alone.client_states[0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"server_step": lambda *_: None}, "must return the new state"),
        (
            {"server_step": lambda _, state, totals: state._replace(optimizer=())},
            r"optimizer .* holds \[\]",
        ),
        ({"new_client_state": lambda *_: {"g": [np.zeros(1)]}}, "one NumPy array for each key"),
        (
            {"uploads": lambda _: dict.fromkeys(("update", "statistics", "count"), Mean)},
            r"as Mean\(\)",
        ),
        (
            {
                "client_step": lambda *_: ClientOutput(
                    dict.fromkeys(("update", "statistics", "count"), 1.0), 0.0, 1
                )
            },
            "state of the ClientOutput holds",
        ),
    ],
)
def test_a_mistake_in_a_round_gets_a_message(installed, mistake, message):
    with pytest.raises(InputError, match=message):
        methods.build(type("Mistaken", (load_method("feddyn"),), mistake))


def test_a_round_of_ones_own_resumes_at_sites_under_a_secure_sum(installed, tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "_MAX_DETAILED_CLIENTS", 0)  # intervals take long to trace
    header, *rows = (row[1:] for row in files.clinic_rows(240))
    tables = {site: [header, *rows[number::3]] for number, site in enumerate("abc")}
    options = sites.SMALL | {"method": "feddyn", "secure_sum": True, "batch_size": 16}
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
