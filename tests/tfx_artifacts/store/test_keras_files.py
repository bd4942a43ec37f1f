import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tf_keras

from keras_models.base.errors import InputError
from keras_models.core.topology import library_of
from support import keras2_styles, keras_styles, models
from tfx_artifacts.store import keras_files

KERAS_3 = Path(__file__).parents[2] / "support" / "keras3"


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_file_of_keras_3_predicts_as_it_did_there(name):
    with np.load(KERAS_3 / "expected.npz") as expected:
        models.assert_close(keras_files.load(KERAS_3 / name)(expected["x"]).numpy(), expected["y"])


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.parametrize(
    "build",
    [
        keras_styles.ensemble_on_a_frozen_base,
        keras_styles.block_called_twice,
        keras_styles.normed_images,  # its hard_sigmoid is another function in Keras 2
        keras2_styles.ensemble_on_a_frozen_base,
    ],
)
def test_a_model_is_read_whole_by_the_keras_that_saved_it(build, name, tmp_path):
    model, x = build(), models.rows(3, 0)[0]
    model.compile(loss="hinge")
    model.save(tmp_path / name)
    found = keras_files.read(tmp_path / name)
    assert found.was_compiled and library_of(found.model) is library_of(model)
    assert len(found.model.trainable_weights) == len(model.trainable_weights)
    models.assert_close(found.model(x).numpy(), model(x).numpy())


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_an_h5_file_that_holds_code_or_no_model_is_refused(library, tmp_path):
    model = models.tiny(extra=[library.layers.Lambda(lambda x: x)], keras=library)
    model.save(tmp_path / "code.h5")
    model.save_weights(tmp_path / "only.weights.h5")
    for name, message in (
        ("code", "Lambda, which would run code"),
        ("only.weights", "only weights"),
    ):
        with pytest.raises(InputError, match=message):
            keras_files.load(tmp_path / f"{name}.h5")


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("keras.layers", "TFSMLayer"),
        ("keras.layers", "TorchModuleWrapper"),
        ("keras.utils", "get_file"),
        ("keras", "config.enable_unsafe_deserialization"),
        ("keras_hub.layers", "Dense"),
        ("os", "system"),
    ],
)
def test_a_keras_3_file_may_name_only_built_in_layers(module, kind, tmp_path):
    path = tmp_path / "model.keras"
    named = b'"module": "keras.layers", "class_name": "LeakyReLU"'
    other = f'"module": "{module}", "class_name": "{kind}"'.encode()
    with zipfile.ZipFile(KERAS_3 / "model.keras") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(named, other))
    with pytest.raises(InputError, match=f"has a {kind}, which would run code"):
        keras_files.load(path)
