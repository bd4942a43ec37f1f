import subprocess
import sys

from support import processes

SCRIPT = """
import sys
import pipelines
from pipelines.options.registry import load_method

pipelines.train, load_method("fedavg")
slow = {"boto3", "dp_accounting", "jax", "scipy", "sklearn", "tensorflow_privacy", "vizier"}
assert not slow & {*sys.modules}, slow & {*sys.modules}

import jax
import numpy as np
import tensorflow_federated as tff

assert type(jax) is type(sys)
assert str(tff.jax.computation(lambda x: x + 1, np.int32).type_signature) == "(int32 -> int32)"
assert tff.aggregators.EncodedSumFactory.quantize_above_threshold(8, 1).create(tff.to_type(np.float32))
"""


def test_libraries_that_training_does_not_need_load_at_their_first_use():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=processes.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
