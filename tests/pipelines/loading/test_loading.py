import hashlib
import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest

from keras_models.architectures import published as conversions
from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from pipelines.loading.models import load_model
from pipelines.options.training import TrainOptions
from support import models, own_models, published

TEXT = {"input_shape": (6,), "classes": 2, "tokens": len(published.PIECES)}


def load(name, input_shape=(8, 8, 3), classes=2, **more):
    return load_model(ModelSpec(str(name), input_shape, classes, **more), TrainOptions())


@pytest.mark.parametrize(
    ("kind", "side", "change"), [("vit", 8, "+lora2"), ("resnet", 20, "+20px")]
)
def test_a_published_image_model_gives_what_numpy_gives(kind, side, change, tmp_path, random):
    x = random.random((2, side, side, 1), np.float32)
    _, model = load(f"as-is:{published.write(tmp_path / kind, kind)}{change}", x.shape[1:])
    models.assert_close(
        model(x - 0.5), np.array([published.features(kind, row.repeat(3, 2)) for row in x])
    )


def test_a_published_bert_gives_what_numpy_gives_and_lora_trains_only_its_own(tmp_path):
    spec, model = load(f"{published.write(tmp_path / 'bert', 'bert')}+lora2", **TEXT)
    network, rows = Network(model), np.int32([[2, 5, 3, 0, 0, 0], [2, 9, 7, 8, 3, 0]])
    found = network(network.get_weights(), rows).features
    models.assert_close(found, np.array([published.features("bert", r[r > 0]) for r in rows]))
    shapes = sorted(tuple(one.shape) for one in network.weight_spec.trainable)
    assert shapes == [(2,), (2, 8), (2, 8), (8, 2), (8, 2), (8, 2)]
    shutil.rmtree(tmp_path / "bert")
    assert Network(spec.build()).weight_spec == network.weight_spec


def test_positions_are_resized_with_pytorchs_bicubic_kernel():
    # Its weights at distances of 1.25, 0.25, 0.75 and 1.75, and at the edge the first three as one.
    models.assert_close(conversions._bicubic(4, 8)[3], np.array([-27, 225, 67, -9]) / 256)
    models.assert_close(conversions._bicubic(4, 8)[0], np.array([283, -27, 0, 0]) / 256)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda content: content[:-9], "safetensors is damaged"),
        ("model.safetensors", lambda content: content[:-4] + b"\xff" * 4, "not finite"),
        ("config.json", lambda content: content[:-9], "config.json is damaged"),
        ("config.json", lambda content: content.replace(b": 16", b": 12"), "needs 0.up.weight"),
        ("config.json", lambda content: content.replace(b": 16", b": -1"), "not from 1 to"),
        ("config.json", lambda content: content.replace(b"vit", b"swin"), "is a swin model"),
        ("config.json", lambda content: content.replace(b"patch", b"p"), "patch_size"),
        ("config.json", lambda content: b'{"hidden_act": "relu",' + content[1:], "Only 'gelu'"),
    ],
)
def test_bad_files_are_refused(file, change, message, tmp_path):
    folder = published.write(tmp_path / "vit", "vit")
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        load(folder)


def test_the_hubs_cache_serves_without_a_network_and_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"Can't download config\.json for hf:my/vit.*network"):
        load("hf:my/vit")
    cached = tmp_path / "models--my--vit"
    for part in ("refs", "snapshots", "blobs"):
        (cached / part).mkdir(parents=True)
    (cached / "refs" / "main").write_text("c" * 40)
    weights = published.write(cached / "snapshots" / ("c" * 40), "vit") / "model.safetensors"
    blob = weights.rename(cached / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest())
    weights.symlink_to(blob)
    assert load("hf:my/vit")[0].config["sha256"] == blob.name
    blob.write_bytes(blob.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match=f"is damaged. Remove {blob}"):
        load("hf:my/vit")


def test_a_function_is_needed_again_only_for_layers_of_its_own(monkeypatch):
    plain, model = load("support.own_models:legacy")
    models.assert_same(model.get_weights(), load("support.own_models:legacy")[1].get_weights())
    assert [*map(len, Network(model).weight_spec)] == [4, 2, 2]
    custom, _ = load("support.own_models:Subclassed", (4,))
    monkeypatch.delattr(own_models, "legacy")
    monkeypatch.setattr(own_models, "WIDTH", 7)
    stored = ModelSpec.from_json(json.loads(json.dumps(vars(plain))))
    assert stored.build().count_params() == model.count_params()
    with pytest.raises(InputError, match="no longer gives the model"):
        custom.build()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("support.own_models:broken", {}, r"ZeroDivisionError.*own_models\.py, line"),
        ("support.nothing:net", {}, "No module named 'support.nothing'"),
        ("support.own_models:few_words", TEXT, r"Start it with Embedding\(216"),
        ("resnet8", TEXT, "needs images.*--model bag"),
        ("bag", {}, "needs text"),
        ("./vit", {"input_shape": (5,)}, "needs images.*--model mlp"),
        ("./vit+10px", {}, r"such as \+12px"),
        ("./bert", {**TEXT, "input_shape": (200,)}, "--max_tokens 128"),
        ("./resnet+lora", {}, "LoRA is for transformers"),
        ("google/vit", {}, "write hf:google/vit"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(name, data, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in ("vit", "bert", "resnet"):
        published.write(tmp_path / kind, kind)
    with pytest.raises(InputError, match=message):
        load(name, **data)
