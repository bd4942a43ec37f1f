"""Checks that exports give the same answers in other environments, which need only TensorFlow.

    python benchmarks/portability.py MODEL/1 [OTHER/1]... --pythons old/bin/python new/bin/python

Each signature answers the same random rows here and there.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np


def answers(version: str) -> dict[str, list]:
    import tensorflow as tf

    model, random = tf.saved_model.load(version), np.random.RandomState(0)
    rows = {}
    for name, spec in sorted(model.signatures["zero_shot"].structured_input_signature[1].items()):
        cells = random.uniform(0, 255 if spec.dtype == tf.uint8 else 3, [50, *spec.shape[1:]])
        rows[name] = tf.fill([50], "a") if spec.dtype == tf.string else tf.cast(cells, spec.dtype)
    outputs = {}
    for name, signature in model.signatures.items():
        others = model.signatures["route"](**rows) if name == "with_experts" else {}
        if mix := signature.structured_input_signature[1].get("label_mix"):
            others["label_mix"] = np.float32(random.dirichlet(np.ones(mix.shape[1]), [1]))
        for output, tensor in signature(**rows, **others).items():
            if tensor.dtype != tf.string:
                outputs[f"{version} {name} {output}"] = tensor.numpy().tolist()
    return outputs


def answers_of(python: str, versions: list[str]) -> tuple[str, dict[str, list]]:
    command = [python, "-I", Path(__file__), *versions]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("versions", nargs="+")
parser.add_argument("--pythons", nargs="+")
arguments = parser.parse_args()
if arguments.pythons:
    ours = answers_of(sys.executable, arguments.versions)[1]
    for python in arguments.pythons:
        release, theirs = answers_of(python, arguments.versions)
        gap = max(np.abs(np.subtract(ours[name], theirs[name])).max() for name in ours)
        print(f"TensorFlow {release}: {len(ours)} outputs differ by at most {gap:.1e}")
else:
    outputs = {name: x for version in arguments.versions for name, x in answers(version).items()}
    print(json.dumps([sys.modules["tensorflow"].__version__, outputs]))
