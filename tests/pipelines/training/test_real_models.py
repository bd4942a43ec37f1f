"""Each method on each kind of data, through to an export that predicts what was evaluated."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import pipelines
from pipelines.data.dataset import Dataset
from support import files, published

_TAKFL = {"distill_epochs": 1, "lambdas": "1,1"}
_LSS = {"pool_size": 1, "lambda_scale": "none", "optimizer": "sgd"}  # these trace soonest
RUNS = {
    ("ddome", "images"): {"model": "mlp-8", "common_expert": "./resnet+8px", "top_k": 1},
    ("takfl", "images"): {"prototypes": "mlp-8,./resnet+frozen+8px", **_TAKFL},
    ("lss", "images"): {"model": "./vit+lora2", "augment": "flip", **_LSS},
    ("pfedmoe", "images"): {"model": "mlp-8", "architectures": "support.own_models:legacy"},
    ("ddome", "text"): {"model": "mlp-8", "encoder": "./bert", "top_k": 1},
    ("takfl", "text"): {"prototypes": "bag-4", **_TAKFL, "lambdas": "1"},
    ("lss", "text"): {"model": "./bert+lora2", **_LSS},
    ("pfedmoe", "text"): {"model": "bag-4"},
    ("ddome", "table"): {"model": "support.own_models:Subclassed", "top_k": 1},
    ("takfl", "table"): {"prototypes": "support.own_models:legacy", **_TAKFL, "lambdas": "1"},
    ("lss", "table"): {"pool_size": 1, "class_weights": "balanced", "schedule": "cosine"},
    ("pfedmoe", "table"): {"model": "mlp-8", "architectures": "mlp-4"},
    ("ddome", "mixed"): {"model": "mlp-8", "encoder": "./bert", "top_k": 1},
    ("lss", "mixed"): {"model": "./bert+lora2", **_LSS},
}  # fmt: skip


@pytest.fixture(scope="module")
def reviews_file(tmp_path_factory):
    random, rows = np.random.default_rng(0), [["stars", "Head line", "review", "mood"]]
    for at in range(300):
        mood = ("good", "bad")[at % 2]
        filler = " ".join(f"w{n}" for n in random.integers(200, size=at % 3))
        rows.append([at % 5, "NA" if at % 7 else "", f"{filler} {mood.title()}!", mood])
    return files.write_csv(tmp_path_factory.mktemp("reviews") / "reviews.csv", rows)


@pytest.fixture(scope="module")
def reviews(reviews_file):
    options = {"label": "mood", "text": "head_line,review", "clients": 4, "scheme": "iid"}
    return pipelines.partition(reviews_file, reviews_file.parent / "data", drop="stars", **options)


@pytest.fixture(scope="module")
def rated_reviews(reviews_file):
    options = {"label": "mood", "text": "review", "clients": 4, "scheme": "iid"}
    return pipelines.partition(reviews_file, reviews_file.parent / "rated", **options)


@pytest.mark.parametrize(("method", "kind"), RUNS)
def test_an_export_predicts_as_its_run_did(method, kind, request, tmp_path, monkeypatch):
    data = request.getfixturevalue(
        {"images": "digits", "text": "reviews", "table": "clinics", "mixed": "rated_reviews"}[kind]
    )
    monkeypatch.chdir(tmp_path)
    folders = [published.write(tmp_path / name, name) for name in ("resnet", "vit", "bert")]
    options = {"rounds": 1, "pretrain_steps": 0, "local_epochs": 2, **RUNS[method, kind]}
    summary = pipelines.train(data, "run", method=method, **options)
    for folder in folders:
        shutil.rmtree(folder)
    assert np.isfinite(float(files.read_csv(tmp_path / "run" / "metrics.csv")[1]["loss"]))

    dataset, scores = Dataset(data), summary["protocols"]["own_test"]
    which = {"prototype": [*scores["prototypes"]][-1]} if method == "takfl" else {}
    by_client = (scores["prototypes"][which["prototype"]] if which else scores)[
        "accuracy_by_client"
    ]
    clients = list(by_client)[: 1 if method == "pfedmoe" else None]
    which |= {"client": clients[0]} if method == "pfedmoe" else {}
    loaded = tf.saved_model.load(str(pipelines.export("run", "model", **which)))
    for client in clients:
        inputs, labels, *_ = dataset.read(
            dataset.ids(["anchor", "train"], "test")[client], share="test"
        )
        found = loaded.signatures["zero_shot"](**inputs)["class_id"].numpy()
        assert (found == labels).mean() == pytest.approx(by_client[client])

    if (method, kind) in (("lss", "text"), ("ddome", "text")):
        words = published.tensors("bert")["embeddings.word_embeddings.weight"].tobytes()
        for folder in ("run", "model"):
            stored = (path for path in (tmp_path / folder).rglob("*") if path.is_file())
            assert sum(path.read_bytes().count(words) for path in stored) == 1
    if (method, kind) == ("lss", "text"):
        assert summary["bytes_up"] == 4 * 4 * (4 * 8 * 2 + 9 * 2)  # adapters and head, of 4 clients
    if (method, kind) == ("takfl", "text"):
        assert summary["accuracy"] > 0.9
        asked = files.write_csv(
            tmp_path / "new.csv", [["review", "Head line"], ["BÁD 😀", ""], ["good", "?"]]
        )
        found = files.read_csv(pipelines.predict("model", asked, "out.csv"))
        assert [row["label"] for row in found] == ["bad", "good"]


def test_text_is_kept_as_typed_and_dropped_columns_are_left_out(reviews):
    inputs = Dataset(reviews).read(0).inputs
    assert list(inputs) == ["head_line", "review"]
    assert set(inputs["head_line"]) == {"NA", ""}
    listed = pipelines.models(reviews)
    assert [one["name"] for one in listed["built_in"]] == ["linear", "mlp", "table", "bag", "bert"]
    assert listed["built_in"][3]["parameters"] == 2**14 * 32 + 33 * 2
    assert {one["takes"] for one in listed["pretrained"]} == {"text"}


def test_mistakes_are_refused_before_training(refused, reviews, reviews_file, tmp_path):
    other = published.write(tmp_path / "other", "bert") / "vocab.txt"
    other.write_text(other.read_text().replace("good", "fine"))
    published.write(tmp_path / "bert", "bert")
    train = f"train {reviews} --out run --method"
    for line, message in {
        f"partition {reviews_file} --out data --label mood --text reveiw": "Did you mean 'review'",
        f"partition {reviews_file} --out data --label mood --text mood": "also the label",
        f"{train} takfl --prototypes ./bert,./other": "different vocabularies",
        f"{train} lss --encoder ./bert --model bag": "Use an mlp",
        f"{train} lss --encoder bert": "never trained",
        f"{train} ddome --model ./bert+lora --expert_start random": "would stay random",
        f"{train} lss --augment flip": "reads images",
        f"{train} lss --class_weights god=2": "Did you mean 'good'",
    }.items():
        assert message in refused(line)
