"""Compares DistilGPT-2's tokens, logits and greedy text with those of Transformers.

The first stage runs in an environment of its own, which has torch and transformers:

    OTHER/bin/python benchmarks/gpt2_reference.py record TEXT.csv.gz --out FILE.npz
    .venv/bin/python benchmarks/gpt2_reference.py compare TEXT.csv.gz --out FILE.npz
"""

import argparse
import csv
import gzip
import sys
from pathlib import Path

import numpy as np
from references import AWKWARD

MODEL, LENGTH, PROMPT, WRITTEN = "distilbert/distilgpt2", 64, "The meaning of life is", 40
SPACING = [
    "a  b   c\n\n d\n\n\ne \n",
    " 's it's IT'S\n'll ''ve",
    "\x85a\x1c\u3000\u3000b\r\n",
    "." * 67,
]


def record(texts: list[str], out: Path) -> None:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)([PROMPT, *texts])["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    end = model.config.eos_token_id
    x = torch.tensor([[end, *row[: LENGTH - 1]] for row in ids[::1000] if len(row) >= LENGTH])
    prompt = torch.tensor([[end, *ids[0]]])
    written = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=WRITTEN, do_sample=False
    )
    outputs = {"x": x, "logits": model(x).logits, "written": written[0, prompt.shape[1] :]}
    np.savez(out, ids=np.concatenate(ids[1:]), counts=[*map(len, ids[1:])], **outputs)
    print({module.__name__: module.__version__ for module in (torch, transformers)})


def compare(texts: list[str], out: Path) -> None:
    import tensorflow as tf

    from keras_models.core.network import Network
    from keras_models.generation.sampling import Writer, sample
    from keras_models.preprocessing.encoders import WindowEncoder
    from pipelines.loading.hub import Published
    from pipelines.loading.models import load_model
    from pipelines.options.training import TrainOptions

    theirs, tokenizer = np.load(out), {**Published(f"hf:{MODEL}").tokenizer(), "length": LENGTH}
    encoder = WindowEncoder([{"input": "text", "type": "text", "tokenizer": tokenizer}])
    expected = np.split(theirs["ids"], np.cumsum(theirs["counts"])[:-1])
    pairs = zip(encoder.tokenize(texts).to_list(), expected, strict=True)
    wrong = sum(ours != reference.tolist() for ours, reference in pairs)
    print(f"Other ids in {wrong} of {len(texts):,} texts, of {len(theirs['ids']):,} tokens.")

    _, model = load_model(encoder.spec_of(f"hf:{MODEL}", 0), TrainOptions())
    logits = theirs["logits"]
    gap = np.abs(model(theirs["x"]).numpy() - logits).max()
    print(f"{model.count_params():,} parameters. Logits of shape {logits.shape}, up to")
    print(f"{abs(logits).max():.0f} in size, differ by at most {gap:.1e}.")

    network = Network(model)

    specs = [network.weight_spec, tf.TensorSpec([None], tf.int32)]

    @tf.function(input_signature=specs, autograph=False)
    def write(weights: object, prompt: tf.Tensor) -> tf.Tensor:
        writer = Writer(lambda x: network(weights, x).logits, [network], {})
        return sample(
            writer,
            prompt,
            length=network.task.positions[0],
            end=network.task.end,
            tokens=WRITTEN,
            temperature=0.0,
            seed=0,
        )

    weights = tf.nest.map_structure(tf.constant, network.get_weights())
    same = np.array_equal(write(weights, encoder.tokenize([PROMPT]).values), theirs["written"])
    print(f"The {WRITTEN} greedy tokens are {'the same' if same else 'different'}.")
    sys.exit(int(wrong or not same or gap > 1e-5 * abs(logits).max()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=["record", "compare"])
    parser.add_argument("text", type=Path, help="A gzipped CSV file with a column `text`.")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    with gzip.open(arguments.text, "rt", newline="") as file:
        passages = [row["text"] for row in csv.DictReader(file)]
    {"record": record, "compare": compare}[arguments.stage](
        [*AWKWARD, *SPACING, *passages], arguments.out
    )
