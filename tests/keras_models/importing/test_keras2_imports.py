"""An earlier run may name a function for which `import keras` meant Keras 2."""

import dataclasses
import importlib

import keras
import pytest
import tf_keras

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError

CODE = """
class Own(keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight("scale", [])  # Keras 3 refuses this

def net():
    return keras.Sequential([keras.Input([4]), Own(), keras.layers.Dense(3)])
"""
STORED = {
    "library": "tf_keras",
    "imports_keras_2": True,
    "shapes": [[], [4, 3], [3]],
    "whole": False,
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        importlib.invalidate_caches()
        return ModelSpec(f"{name}:net", (4,), 3, config=STORED)

    return write


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("plain", "import keras"),
        ("from_tensorflow", "from tensorflow import keras"),
        ("dotted", "import tensorflow.keras as keras"),
        ("attribute", "import tensorflow as tf; keras = tf.keras"),
        ("upgraded", "import tf_keras as keras"),
    ],
)
def test_it_is_built_with_keras_2_and_nobody_else_is_affected(name, line, write):
    assert isinstance(write(f"earlier_{name}", line + CODE).build(), tf_keras.Model)
    own = importlib.import_module(f"earlier_{name}").keras
    assert own.Model is (tf_keras if name == "upgraded" else keras).Model


def test_a_function_that_now_gives_the_other_keras_is_refused(write):
    spec = write("earlier_indirect", "from support.keras_styles import one_logit as net")
    with pytest.raises(InputError, match="import tf_keras as keras"):
        spec.build()
    spec = write("switched", "import tf_keras as keras" + CODE)
    with pytest.raises(InputError, match="Write `import keras`"):
        dataclasses.replace(
            spec, config=STORED | {"imports_keras_2": False, "library": "keras"}
        ).build()
