"""Next tokens from end to end, on a tiny GPT-2 with LoRA adapters as DDOME's experts."""

import csv
import json

import numpy as np
import pytest
from scipy.special import log_softmax

import pipelines
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.preprocessing.encoders import WindowEncoder
from pipelines.data.dataset import Dataset
from pipelines.loading.hub import Published
from pipelines.loading.models import load_model
from pipelines.options.training import TrainOptions
from pipelines.training.config import RunConfig
from support import files, gpt2, serving
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.server import lanes
from tfx_artifacts.server.stopping import run_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("text"), np.random.default_rng(0)
    words = [["the", "aaaa", "he's"], ["12", "é", "e1"]]
    rows = [["site", "text"]]
    rows += [[f"s{n % 4}", " ".join(random.choice(words[n % 2], 6))] for n in range(160)]
    settings = {"task": "next_token", "text": "text", "client_column": "site", "anchors": 2}
    pipelines.partition(files.write_csv(folder / "text.csv", rows), folder / "data", **settings)
    gpt2.write(folder / "gpt2")
    return folder


@pytest.fixture(scope="module")
def summary(folder):
    settings = {"rounds": 4, "max_tokens": 8, "learning_rate": 0.05, "gate_learning_rate": 0.5}
    model = f"{folder / 'gpt2'}+lora2"
    return pipelines.train(
        folder / "data", folder / "run", method="ddome", anchors="dataset", model=model, **settings
    )


@pytest.fixture(scope="module")
def model(folder, summary):
    return pipelines.export(folder / "run", folder / "model")


@pytest.fixture(scope="module")
def loaded(model):
    """Loading takes seconds, so the commands reuse this too."""
    export, load, open_session = Export(model), Export.load, Export.session
    loaded, session = export.load(), export.session()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Export, "load", lambda one: loaded if one.path == model else load(one))
        patch.setattr(
            Export, "session", lambda one: session if one.path == model else open_session(one)
        )
        yield loaded


def test_a_published_gpt2_gives_its_own_logits_with_new_adapters_and_when_split(folder):
    tokenizer = {**Published(str(folder / "gpt2")).tokenizer(), "length": 8}
    encoder = WindowEncoder([{"input": "text", "type": "text", "tokenizer": tokenizer}])
    _, built = load_model(encoder.spec_of(f"{folder / 'gpt2'}+lora2", 0), TrainOptions())
    x, network = encoder.encode({"text": ["the aaaa he's 12 é"]})[:1], Network(built)
    expected = gpt2.logits(x[0].numpy())
    np.testing.assert_allclose(built(x)[0], expected, atol=2e-5)
    assert [spec.shape for spec in network.weight_spec.trainable] == [(8, 2)] * 2 + [(2, 8)] * 2
    extractor, head = network.split()
    np.testing.assert_allclose(head.model(extractor.model(x))[0], expected, atol=2e-5)
    assert not head.weight_spec.trainable


def test_training_starts_from_the_published_models_bits_and_lowers_them(folder, summary, loaded):
    dataset, by_client, exported = Dataset(folder / "data"), [], []
    tokenizer = {"pieces": gpt2.PIECES, "merges": gpt2.MERGES, "end": gpt2.END}
    tokenize = WindowEncoder([{"input": "text", "tokenizer": tokenizer}]).tokenize
    for number in dataset.numbers("anchor", "train"):
        texts, nats = dataset.read(number, share="test").inputs["text"], 0.0
        for ids in tokenize(texts).to_list():
            read, targets = [gpt2.END, *ids], [*ids, gpt2.END]
            logits = np.vstack(
                [gpt2.logits(read[start : start + 8]) for start in range(0, len(read), 8)]
            )
            nats -= log_softmax(logits, 1)[range(len(read)), targets].sum()
        by_client.append(nats / np.log(2) / sum(len(text.encode()) + 1 for text in texts))
        answer = loaded.signatures["zero_shot"](text=texts)
        exported.append(np.average(answer["bits_per_byte"], weights=answer["bytes"]))
    assert summary["initial_bits_per_byte"] == pytest.approx(np.mean(by_client), rel=1e-5)
    assert summary["bits_per_byte"] == pytest.approx(np.mean(exported), rel=1e-5)
    assert summary["trivial"]["bits_per_byte"] < 4
    assert summary["bits_per_byte"] < summary["initial_bits_per_byte"] - 0.05


def test_the_context_chooses_the_experts_that_write(folder, model, loaded):
    sample = "12 é e1 12 é\n12"
    (folder / "context.txt").write_text(sample, "utf-16", newline="\r\n")
    answer = pipelines.generate(
        model, "the", context=folder / "context.txt", tokens=1, temperature=0
    )
    route = loaded.signatures["route"](text=[sample])
    assert (answer["experts"], answer["shares"]) == (route["experts"].numpy()[0].tolist(), [1])
    stated = {name: route[name] for name in ("experts", "model_id")}
    after = loaded.signatures["with_experts"](text=["the"], **stated)["next_token"]
    assert answer["text"] == after.numpy()[0].decode()
    by_prompt = loaded.signatures["generate"](
        prompt=["the aaaa he's", sample],
        context=["", ""],
        tokens=[0, 0],
        temperature=[0.0, 0.0],
        seed=[0, 0],
    )
    assert by_prompt["experts"].numpy().tolist() == [[1 - answer["experts"][0]], answer["experts"]]


def test_a_server_writes_for_each_row_alone_and_bounds_the_work(model, monkeypatch):
    row = {"prompt": "the", "context": "", "tokens": 20, "temperature": 1, "seed": 1}
    with serving.serving(model) as client:
        rows = [row, {**row, "seed": 2}, row]
        first, other, again = client.predict(signature_name="generate", instances=rows)[
            "predictions"
        ]
        body = {"signature_name": "generate", "instances": [{**row, "tokens": 10**6}]}
        status, answer = client.ask(f"{serving.MODEL}:predict", body)
        body["instances"] = [{**row, "tokens": tokens} for tokens in [4096] * 9 + [-(10**6)]]
        too_many = client.ask(f"{serving.MODEL}:predict", body)
        calls = client.metric("batch_rows_count")
        long = [{**row, "tokens": 300, "seed": seed} for seed in (1, 2)]
        sliced = client.predict(signature_name="generate", instances=long)["predictions"]
        assert client.metric("batch_rows_count") == calls + 2
        # The model's loops ask whether their caller is still there.
        monkeypatch.setattr(lanes, "run_until", lambda _, call: run_until(lambda: True, call))
        assert client.ask(f"{serving.MODEL}:predict", {**body, "instances": [row]})[0] == 500
    assert sliced[0]["text"].startswith(first["text"]) and sliced[0] != sliced[1]
    assert too_many[0] == 400 and "36,865 tokens in all" in too_many[1]["error"]
    assert first == again != other
    assert status == 400
    assert "tokens must be from 0 to 4096" in answer["error"]


def test_predict_scores_each_text_and_bless_judges_by_bits(folder, model, summary, loaded):
    with pipelines.predict(model, folder / "text.csv", folder / "scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 160
    assert {"label", "probability", "bits_per_byte", "expert"} <= rows[0].keys()
    check = pipelines.bless(model, folder / "data", floor=8)["checks"][0]
    assert check["score"] == pytest.approx(summary["validation"]["bits_per_byte"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model mlp", "does not predict next tokens"),
        ("--augment mask", "not for next tokens"),
        ("--method fedproto", "is not for next_token"),
        ("--model {}/gpt2 --max_tokens 33", "reads 32 tokens at most"),
    ],
)
def test_what_does_not_suit_next_tokens_is_refused(folder, refused, flags, message):
    assert message in refused(
        f"train {folder}/data --out run --method fedavg {flags.format(folder)}"
    )


def test_the_defaults_for_text_replace_a_methods_own_but_not_the_users(folder):
    def options(**stated):
        return RunConfig.of(Dataset(folder / "data"), stated).flat()

    assert {"optimizer": "sgd", "gradient_clip": 1}.items() <= options(method="lss").items()
    takfl = options(method="takfl", optimizer="adam", rounds=3)
    assert (takfl["learning_rate"], takfl["rounds"], takfl["distill_epochs"]) == (0.002, 3, 1)


def test_a_gpt2_that_would_be_read_wrongly_is_refused(tmp_path):
    with pytest.raises(InputError, match="activation_function = 'relu'"):
        Published(str(gpt2.write(tmp_path / "relu", activation_function="relu"))).tokenizer()
    cut = gpt2.write(tmp_path / "cut")
    whole = Published(str(cut)).tokenizer()
    (cut / "merges.txt").write_text("h e\n")
    with pytest.raises(InputError, match="1 merges can't make"):
        Published(str(cut)).tokenizer()
    model = {"vocab": json.loads((cut / "vocab.json").read_text())}
    model["merges"] = [merge.split() for merge in gpt2.MERGES]
    (cut / "vocab.json").unlink()
    (cut / "tokenizer.json").write_text(json.dumps({"model": model}))
    assert Published(str(cut)).tokenizer() == whole
