"""Regression and multi-label, from a file to predictions and a blessing."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

import pipelines
from pipelines.data.dataset import Dataset
from pipelines.training.config import RunConfig
from support import files, serving
from tff_algos import runtime

RANDOM = np.random.default_rng(0)
ROWS = 600
SITES = np.arange(ROWS) % 12
SIGNALS = RANDOM.normal(size=(ROWS, 2))
# So many copies of one signal make SGD diverge on a squared error, unless its steps are clipped.
X = np.column_stack([SIGNALS[:, 0, None] + RANDOM.normal(0, 0.1, (ROWS, 40)), SIGNALS[:, 1]])
PRICE = 3e5 + SIGNALS @ [5e4, 2e4] + RANDOM.normal(0, 5e3, ROWS)
TAGS = np.int32(SIGNALS > [0, 0.5])


def partition(folder, targets):
    header = ["site", *(f"x{n}" for n in range(X.shape[1])), *targets]
    file = files.write_csv(
        folder / "in.csv", [header, *zip(SITES, *X.T, *targets.values(), strict=True)]
    )
    return file, pipelines.partition(
        file, folder / "data", label=",".join(targets), client_column="site"
    )


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    return partition(tmp_path_factory.mktemp("prices"), {"price": PRICE})


@pytest.fixture(scope="module")
def tags(tmp_path_factory):
    return partition(tmp_path_factory.mktemp("tags"), {"a": TAGS[:, 0], "b": TAGS[:, 1]})


def train_and_predict(file, data, folder, options, **asked):
    summary = pipelines.train(data, folder / "run", model="linear", pretrain_steps=0, **options)
    model = pipelines.export(folder / "run", folder / "model")
    for _ in range(2):  # earlier predictions may be replaced
        out = pipelines.predict(model, file, folder / "out.csv", **asked)
    return summary, model, files.read_csv(out)


def test_numbers_are_learned_predicted_and_blessed_in_their_own_unit(prices, tmp_path, monkeypatch):
    file, data = prices
    options = {"method": "fedavg", "rounds": 30, "validate_every": 15}
    summary, model, answers = train_and_predict(file, data, tmp_path, options)
    errors = np.array([float(row["prediction"]) for row in answers]) - PRICE
    assert summary["rmse"] < summary["trivial"]["rmse"] / 3 and summary["best_round"] > 0
    for site, scores in summary["protocols"]["unseen_clients"]["clients"].items():
        assert scores["rmse"] == pytest.approx(
            np.mean(errors[int(site) == SITES] ** 2) ** 0.5, 1e-4
        )
    assert "RMSE, always the mean" in pipelines.report(tmp_path / "run").read_text()
    with pytest.raises(pipelines.InputError, match="has no probability"):
        pipelines.predict(model, file, tmp_path / "out.csv", probabilities=True)

    with serving.serving(model.parent, model_name="prices") as client:
        row = {f"x{n}": value for n, value in enumerate(X[0])}
        _, answer = client.ask("/v1/models/prices:predict", {"instances": [row]})
    assert answer["predictions"] == [[pytest.approx(PRICE[0] + errors[0], 1e-5)]]

    read, in_work = Dataset.read, []

    def watched(*given, **named):
        in_work.append(runtime.in_client_work())
        return read(*given, **named)

    monkeypatch.setattr(Dataset, "read", watched)
    verdict = pipelines.bless(model, data)
    score = verdict["checks"][0]["score"]
    assert verdict["blessed"] and score == pytest.approx(summary["validation"]["rmse"], 1e-4)
    assert in_work and all(in_work)
    assert not pipelines.bless(model, data, floor=0.9 * score)["blessed"]


def test_sets_of_labels_are_predicted_as_they_were_scored(tags, tmp_path):
    file, data = tags
    options = {"method": "fedavg", "rounds": 20, "learning_rate": 1, "loss": "binary_crossentropy"}
    summary, _, answers = train_and_predict(file, data, tmp_path, options, probabilities=True)
    predicted = np.array([[name in row["label"].split("|") for name in "ab"] for row in answers])
    probabilities = np.array(
        [[float(row[f"probability_{name}"]) for name in "ab"] for row in answers]
    )
    assert (predicted == (probabilities > 0.5)).all() and summary["auc"] > 0.95
    for site, score in summary["micro_f1_by_client"].items():
        held = int(site) == SITES
        assert score == pytest.approx(f1_score(TAGS[held], predicted[held], average="micro"))
    assert RunConfig.of(Dataset(data), {"method": "fedavg"}).local.learning_rate == 2 * 0.05


@pytest.mark.parametrize(
    ("method", "task", "options"),
    [
        ("ddome", "prices", {"experts": 2, "anchor_rounds": 1}),
        ("takfl", "tags", {"prototypes": "mlp-4,mlp-8", "distill_epochs": 1}),
        ("lss", "prices", {"pool_size": 2}),
        ("pfedmoe", "tags", {"architectures": "mlp-12", "rounds": 30}),
    ],
)
def test_each_method_learns_and_exports_what_it_was_scored_on(
    method, options, task, request, tmp_path
):
    file, data = request.getfixturevalue(task)
    options = {"model": "mlp-8", "rounds": 6, "pretrain_steps": 0, **options}
    summary = pipelines.train(data, tmp_path / "run", method=method, **options)
    personal, dataset = method == "pfedmoe", Dataset(data)
    number = dataset.numbers("train" if personal else "unseen")[0]
    site = dataset.clients[number]["id"]
    model = pipelines.export(tmp_path / "run", tmp_path / "m", client=site if personal else None)
    out = pipelines.predict(model, file, tmp_path / "out.csv", client_column="site")

    rows = dataset.read(number, share="test" if personal else "main").rows
    answers = np.array(files.read_csv(out))[rows]
    scores = summary["protocols"]["own_test" if personal else "unseen_clients"]
    scores = scores["prototypes"]["mlp-8"] if "prototypes" in scores else scores
    if task == "prices":
        errors = [float(row["prediction"]) for row in answers] - PRICE[rows]
        assert scores["clients"][site]["rmse"] == pytest.approx(np.mean(errors**2) ** 0.5, 1e-4)
        assert summary["rmse"] < summary["initial_rmse"]
    else:
        predicted = [[name in row["label"].split("|") for name in "ab"] for row in answers]
        expected = f1_score(TAGS[rows], predicted, average="micro")
        assert scores["clients"][site]["micro_f1"] == pytest.approx(expected)
        assert summary["micro_f1"] > summary["initial_micro_f1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method fedproto", "each class"),
        ("--method fedavg --metric accuracy", "rmse, mae, r2"),
        ("--method fedavg --class_weights balanced", "for classes"),
        ("--method takfl --teachers confidence", "not for regression"),
        ("--method fedavg --model linear-8", "takes no numbers"),
    ],
)
def test_what_does_not_apply_is_refused_before_anything_is_written(flags, message, prices, refused):
    assert message in refused(f"train {prices[1]} --out run {flags}")
