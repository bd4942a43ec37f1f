import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_models.base.errors import InputError
from support import keras_styles, models
from tfx_artifacts.store import keras_files

KERAS_3 = Path(__file__).parents[2] / "support" / "keras3"


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_file_of_keras_3_predicts_as_it_did_there(name):
    with np.load(KERAS_3 / "expected.npz") as expected:
        models.assert_close(keras_files.load(KERAS_3 / name)(expected["x"]).numpy(), expected["y"])


def test_a_layer_that_keras_3_computes_differently_is_refused_by_name(tmp_path):
    path = tmp_path / "model.keras"
    with zipfile.ZipFile(KERAS_3 / "model.keras") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"silu"', b'"hard_sigmoid"'))
    with pytest.raises(InputError, match=r"from Keras 3 and has the activation hard_sig.*savez"):
        keras_files.load(path)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_functional_model_is_read_whole_although_tf_keras_is_imported(name, tmp_path):
    model, x = keras_styles.ensemble_on_a_frozen_base(), models.rows(3, 0)[0]
    model.compile(loss="hinge")
    model.save(tmp_path / name)
    found = keras_files.read(tmp_path / name)
    assert found.was_compiled
    assert len(found.model.trainable_weights) == len(model.trainable_weights)
    models.assert_close(found.model(x).numpy(), model(x).numpy())


def test_an_h5_file_that_holds_code_or_no_model_is_refused(tmp_path):
    model = models.tiny(extra=[keras.layers.Lambda(lambda x: x)])
    model.save(tmp_path / "code.h5")
    model.save_weights(tmp_path / "only.h5")
    for name, message in (("code.h5", "Lambda, which would run code"), ("only.h5", "only weights")):
        with pytest.raises(InputError, match=message):
            keras_files.load(tmp_path / name)
