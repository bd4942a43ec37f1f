import pytest
import tensorflow as tf

from keras_models.core.gpus import gpu_warnings


@pytest.mark.parametrize(
    ("capability", "compiles"), [((7, 5), 0), ((8, 6), 0), ((9, 0), 0), ((10, 0), 1)]
)
def test_a_gpu_changes_the_bits_and_only_a_b200_compiles_kernels(capability, compiles, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [capability])
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda gpu: {"compute_capability": gpu}
    )
    first, *others = gpu_warnings()
    assert "TF32" in first
    assert ["30 minutes" in one for one in others] == [True] * compiles
