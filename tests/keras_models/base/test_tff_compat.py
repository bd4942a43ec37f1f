"""What importing fedweave does to a program, and what only the command may do."""

import sys

from support import processes

LIBRARY = """
import gc, os, sys
import tff_algos
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import keras, tf_keras

tff_algos.build_fedavg
assert tff.aggregators.EncodedSumFactory.quantize_above_threshold(8, 1).create(tff.to_type(np.float32))
assert tff.aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(1.0, 100.0).create(tff.to_type(np.float32))
assert tf.keras.Model is keras.Model and "TF_USE_LEGACY_KERAS" not in os.environ
assert sys.modules["tensorflow"] is tf
assert issubclass(tff.learning.metrics.NumExamplesCounter, tf_keras.metrics.Metric)

held = (one for module in [*sys.modules.values()] for one in [module, *getattr(module, "__dict__", {}).values()])
proxies = {one.__name__.partition(".")[0] for one in held if type(one).__name__ == "_Proxy"}
assert proxies == {"tensorflow_federated", "tensorflow_model_optimization", "tensorflow_privacy", "vizier"}, proxies
assert gc.isenabled() and gc.get_freeze_count() == frozen_by_python
"""
COMMAND = """
import gc, sys
from pipelines.cli.main import prepare_process

prepare_process()
import pipelines
from pipelines.options.registry import load_method

pipelines.train, load_method("fedavg")
slow = {"boto3", "dp_accounting", "jax", "matplotlib", "scipy", "sklearn", "tensorflow_privacy", "vizier"}
assert not slow & {*sys.modules}, slow & {*sys.modules}
assert gc.isenabled() and gc.get_freeze_count() > 100_000

import keras, numpy as np, scipy

assert type(scipy) is type(sys)
assert keras.layers.Dense(2)(np.ones((1, 3))).shape == (1, 2)
"""


def test_the_library_changes_only_what_tff_sees():
    start = "import gc; frozen_by_python = gc.get_freeze_count()"
    done = processes.run(sys.executable, "-c", start + LIBRARY)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_command_loads_seldom_used_libraries_at_their_first_use():
    done = processes.run(sys.executable, "-c", COMMAND)
    assert (done.returncode, done.stderr) == (0, "")
