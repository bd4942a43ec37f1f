import sys

import keras
import numpy as np
import pytest
import tf_keras

import pipelines
from support import models, processes
from tfx_artifacts.store import keras_files


@pytest.fixture
def saved(tmp_path, random):
    """A base with batch norm, and two tunings of it: their paths and their weights."""
    paths, weights = [tmp_path / f"{name}.keras" for name in ("base", "a", "b")], []
    for at, path in enumerate(paths):
        model = models.tiny(extra=[keras.layers.BatchNormalization()])
        weights.append([np.float32(random.uniform(0.01, 1, w.shape)) for w in model.get_weights()])
        model.set_weights(weights[-1])
        model.layers[0].trainable = at != 0
        model.save(path)
    return paths, weights


def merged(paths, **options):
    return keras_files.load(
        pipelines.merge(paths[0], paths[1:], paths[0].with_name("out.keras"), **options)
    )


def test_task_arithmetic_scales_weights_but_never_statistics(saved):
    paths, (base, a, b) = saved
    model = merged(paths, lambdas="1,3", scale=4)
    scales = [4, 4, 4, 4, 1, 1, 4, 4]
    expected = [
        w + s * (0.25 * x + 0.75 * y - w) for s, w, x, y in zip(scales, base, a, b, strict=True)
    ]
    models.assert_close(model.get_weights(), expected)
    assert not model.layers[0].trainable


def test_ties_without_trimming_averages_the_changes_that_agree(saved):
    paths, (base, a, b) = saved
    first, second = a[0] - base[0], b[0] - base[0]
    larger = np.where(abs(first) > abs(second), first, second)
    expected = base[0] + np.where(first * second > 0, (first + second) / 2, larger)
    models.assert_close(merged(paths, rule="ties", trim_rate=0).get_weights()[0], expected)


def test_adamerging_stays_between_the_tuned_models(saved, tmp_path):
    paths, (_, a, b) = saved
    np.savez(tmp_path / "rows.npz", x=models.rows(40, 0)[0])
    found = merged(paths, rule="adamerging", data=tmp_path / "rows.npz").get_weights()
    shares = (found[0] - b[0]) / (a[0] - b[0])
    assert 0 <= shares.mean() <= 1 and abs(shares.mean() - 0.5) > 0.05 > shares.std()


def test_models_saved_by_tf_keras_merge_too(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input([2]), tf_keras.layers.Dense(2, "softmax")])
    paths = [tmp_path / "base.keras", tmp_path / "tuned.keras"]
    model.save(paths[0])
    model.set_weights([np.ones((2, 2)), np.ones(2)])
    model.save(paths[1])
    out = pipelines.merge(paths[0], paths[1:], tmp_path / "out.keras")
    models.assert_close(tf_keras.saving.load_model(out).get_weights(), model.get_weights())


def test_a_model_that_does_not_match_or_holds_code_is_refused(saved):
    paths, _ = saved
    models.tiny(hidden=7).save(paths[2])
    with pytest.raises(
        pipelines.InputError, match=r"b\.keras does not match the base at the layer 'dense"
    ):
        merged(paths)
    models.tiny(extra=[keras.layers.Lambda(lambda x: x)]).save(paths[2])
    with pytest.raises(pipelines.InputError, match="would run code"):
        merged(paths)
    assert not paths[0].with_name("out.keras").exists()


def test_the_command_writes_a_file_that_keras_itself_loads(tmp_path):
    paths = [tmp_path / f"{name}.keras" for name in ("base", "a", "b", "out")]
    for value, path in zip((0, 1, 4), paths, strict=False):
        inner = keras.Sequential([keras.Input([2]), keras.layers.Dense(2, "relu")])
        model = keras.Model(rows := keras.Input([2]), keras.layers.Dense(2)(inner(rows)))
        model.compile("adam", "mse")
        model.set_weights([np.full(w.shape, value) for w in model.get_weights()])
        model.save(path)
    done = processes.run(processes.FEDWEAVE, "merge", "--base", *paths[:3], "--out", paths[3])
    assert (done.returncode, done.stderr) == (0, "")
    program = "import keras, sys; print({float(w.mean()) for w in keras.saving.load_model(sys.argv[1]).get_weights()})"
    assert processes.run(sys.executable, "-c", program, paths[3]).stdout == "{2.5}\n"
