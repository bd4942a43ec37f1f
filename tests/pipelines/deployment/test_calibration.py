import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics

import pipelines
from keras_models.tasks.histogram import EDGES
from pipelines.deployment.calibration import best_threshold
from support import files
from support.partitioning import partition, write_columns


def test_thresholds_agree_with_a_search_over_the_rows(random):
    p = random.beta(1, 4, 500)
    y = random.uniform(size=500) < p
    bins = np.searchsorted(EDGES, p, side="right")
    histogram = np.array(
        [np.bincount(bins[y == label], minlength=len(EDGES) + 1) for label in (0, 1)]
    )
    for rule, score in {
        "balanced_accuracy": metrics.balanced_accuracy_score,
        "macro_f1": lambda *both: metrics.f1_score(*both, average="macro"),
    }.items():
        edge, *_ = best_threshold(histogram, rule)
        assert score(y, p >= edge) == pytest.approx(
            max(score(y, p >= other) for other in EDGES[50:95])
        )
    edge, recall, specificity = best_threshold(histogram, "recall=0.9")
    assert (recall, specificity) == pytest.approx([np.mean(p[y] >= edge), np.mean(p[~y] < edge)])
    assert recall >= 0.9 > np.mean(p[y] >= EDGES[edge < EDGES][0])
    with pytest.raises(pipelines.InputError, match="takes a probability"):
        best_threshold(histogram, "1.5")


def test_an_export_carries_its_temperature_and_threshold(tmp_path, random):
    x = random.normal(size=900)
    rows = zip(
        np.arange(900) % 3,
        x,
        np.where(random.uniform(size=900) < expit(2 * x), "yes", "no"),
        strict=True,
    )
    file = files.write_csv(tmp_path / "in.csv", [["site", "x", "y"], *rows])
    data = pipelines.partition(file, tmp_path / "data", label="y", client_column="site")
    options = {"model": "linear", "rounds": 3, "pretrain_steps": 0, "learning_rate": 0.3}
    pipelines.train(data, tmp_path / "run", method="fedavg", **options)

    def answers(name, **options):
        model = pipelines.export(tmp_path / "run", tmp_path / name, **options)
        answered = files.read_csv(pipelines.predict(model, file, tmp_path / f"{name}.csv"))
        return (
            pipelines.inspect(model),
            answered,
            np.array([float(r["probability_yes"]) for r in answered]),
        )

    plain, _, before = answers("plain")
    manifest, answered, after = answers("tuned", calibrate=True, threshold="recall=0.95")
    chosen = manifest["calibration"]
    assert chosen["temperature"] != 1 and manifest["model_id"] != plain["model_id"]
    np.testing.assert_allclose(after, expit(logit(before) / chosen["temperature"]), atol=1e-5)
    said_yes = np.array([row["label"] == "yes" for row in answered])
    assert chosen["threshold"] < 0.45 and (said_yes == (after >= chosen["threshold"])).all()
    stated = [float(row["probability"]) for row in answered]
    np.testing.assert_allclose(stated, np.where(said_yes, after, 1 - after), atol=1e-5)


def test_a_recall_holds_for_the_rarer_class_at_every_client_of_an_adapted_model(tmp_path, random):
    def hospitals(name, shares, rows):
        is_case = random.uniform(size=rows * len(shares)) < np.repeat(shares, rows)
        x = (1.5 * is_case + random.normal(size=(2, len(is_case)))).round(3)
        table = {"site": np.repeat(range(len(shares)), rows), "a": x[0], "b": x[1]}
        return write_columns(tmp_path / name, table | {"y": np.where(is_case, "case", "control")})

    data = partition(
        hospitals("in.csv", [0.03, 0.1, 0.3, 0.8] * 4, 250),
        client_column="site",
        validation_clients=6,
    )
    options = {
        "model": "linear",
        "adapt": True,
        "rounds": 10,
        "pretrain_steps": 0,
        "learning_rate": 0.3,
    }
    summary = pipelines.train(data.path, tmp_path / "run", method="fedavg", **options)
    assert "label_mix" in summary["adaptation"]["chosen"]
    new = hospitals("new.csv", [0.02, 0.9], 8000)

    def recalls(name, **options):
        model = pipelines.export(
            tmp_path / "run", tmp_path / name, threshold="recall=0.9", **options
        )
        rows = files.read_csv(
            pipelines.predict(model, new, model / "p.csv", client_column="site", keep="y")
        )
        return [
            np.mean([r["label"] == name for r in rows if (r["client"], r["y"]) == (site, name)])
            for site in "01"
        ]

    assert recalls("case", calibrate=True) == pytest.approx([0.9, 0.9], abs=0.06)
    assert recalls("control", positive_class="Control") == pytest.approx([0.9, 0.9], abs=0.06)
    with pytest.raises(pipelines.InputError, match="Choose from: case, control"):
        recalls("other", positive_class="ill")
