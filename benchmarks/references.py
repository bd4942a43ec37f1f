"""Compares the pretrained models and the tokeniser with their reference implementations.

Those are no dependency of fedweave, so the first stage runs in an environment of its own, which
has torch, timm and transformers:

    OTHER/bin/python benchmarks/references.py record --images FILE --text FILE --out DIR
    .venv/bin/python benchmarks/references.py compare --images FILE --text FILE --out DIR
"""

import argparse
import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from keras_models.architectures.names import HUB, PUBLISHED, Name

IMAGE_MODELS = (
    "resnet18-imagenet",
    "hf:timm/resnet50.a1_in1k",
    "resnet50-imagenet",
    "vit-base",
    "vit-base+64px",
    "dinov2-small",
    "dinov2-small+56px",
)
TEXT_MODELS = tuple(name for name, model in PUBLISHED.items() if model.takes == "text")
TOKENIZERS = ("bert-tiny", "hf:google-bert/bert-base-cased")
AWKWARD = [
    "",
    " \t\n",
    "Crème brûlée, naïve façade; ÅNGSTRÖM İstanbul straße e\u0301",
    "so good 😀😀 👍🏽 ❤️ 👨‍👩‍👧 ok😀",
    "ΟΔΥΣΣΕΥΣ και Σίσυφος",
    "北京欢迎你 こんにちは がぎ 한국어 हिन्दी العربية",
    "zero\u200bwidth no\xa0break soft\xadhyphen nul\x00 bad\ufffd line\u2028end",
    "“quotes” — dashes… $5+3=8 ≠ 9 ##ing ﬁne ①",
    "a" * 100 + " " + "b" * 101,
    "unaffable " * 200,
]
LENGTH, ROWS = 128, 4


def record(images: np.ndarray, texts: list[str], out: Path) -> None:
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    outputs: dict[str, Any] = {}
    for name in IMAGE_MODELS:
        repository, side = _repository(name), Name.parse(name).side or 224
        x = torch.tensor(images).permute(0, 3, 1, 2) / 255
        x = torch.nn.functional.interpolate(x, side, mode="bilinear")
        if repository.startswith("timm/"):
            model = timm.create_model(f"hf_hub:{repository}", pretrained=True, num_classes=0).eval()
            mean, std = (model.pretrained_cfg[key] for key in ("mean", "std"))
        else:
            model = transformers.AutoModel.from_pretrained(repository).eval()
            processor = transformers.AutoImageProcessor.from_pretrained(repository)
            mean, std = processor.image_mean, processor.image_std
        x = (x - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
        y = model(x, interpolate_pos_encoding=True) if "vit" in name else model(x)
        if not repository.startswith("timm/"):
            y = y.pooler_output.flatten(1) if "resnet" in name else y.last_hidden_state[:, 0]
        outputs[name] = y.numpy()
    for name in dict.fromkeys((*TEXT_MODELS, *TOKENIZERS)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(_repository(name))
        settings = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
        if name in TOKENIZERS:
            outputs[f"ids {name}"] = tokenizer(texts, **settings)["input_ids"]
        if name in TEXT_MODELS:
            batch = tokenizer(texts[: len(AWKWARD) + ROWS], return_tensors="pt", **settings)
            states = transformers.AutoModel.from_pretrained(_repository(name)).eval()(**batch)[0]
            mask = batch["attention_mask"][..., None]
            outputs[name] = ((states * mask).sum(1) / mask.sum(1)).numpy()
    np.savez(out, **{key.replace("/", "_"): value for key, value in outputs.items()})
    print({module.__name__: module.__version__ for module in (torch, timm, transformers)})


def compare(images: np.ndarray, texts: list[str], out: Path) -> None:
    from keras_models.architectures.names import AS_IS
    from keras_models.preprocessing.encoders import Encoder
    from pipelines.loading.hub import Published
    from pipelines.loading.models import load_model
    from pipelines.options.training import TrainOptions

    def reader(name: str) -> Encoder:
        tokenizer = {**Published(Name.parse(name).base).tokenizer(), "length": LENGTH}
        return Encoder([{"input": "inputs", "type": "text", "tokenizer": tokenizer}])

    recorded, worst = np.load(out), 0.0
    for name in TOKENIZERS:
        ids = reader(name).encode({"inputs": texts}).numpy()
        wrong = np.flatnonzero((ids != recorded[f"ids {name}".replace("/", "_")]).any(axis=1))
        print(f"{name}: other ids in {len(wrong)} of {len(texts):,} texts", wrong[:10], flush=True)
        worst = max(worst, len(wrong))
    pixels = Encoder([{"input": "inputs", "type": "image", "shape": images.shape[1:]}])
    print("| model | parameters | largest difference | largest value |")
    for name in (*IMAGE_MODELS, *TEXT_MODELS):
        is_text = name in TEXT_MODELS
        encoder, rows = (
            (reader(name), texts[: len(AWKWARD) + ROWS]) if is_text else (pixels, images)
        )
        _, model = load_model(encoder.spec_of(AS_IS + name, 2), TrainOptions())
        theirs = recorded[name.replace("/", "_")]
        gap = np.abs(model(encoder.encode({"inputs": rows})).numpy() - theirs).max()
        print(
            f"| {name} | {model.count_params():,} | {gap:.1e} | {abs(theirs).max():.1f} |",
            flush=True,
        )
        worst = max(worst, gap)
    sys.exit(int(worst > 1e-4))


def _repository(name: str) -> str:
    return Name.parse(name).base.removeprefix(HUB)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=["record", "compare"])
    for flag in ("--images", "--text", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with arguments.text.open(newline="") as file:
        news = [f"{row['title']} {row['text']}" for row in csv.DictReader(file)]
    stage = {"record": record, "compare": compare}[arguments.stage]
    stage(
        np.load(arguments.images)["x_test"][:ROWS],
        [*AWKWARD, *news],
        arguments.out / "references.npz",
    )
