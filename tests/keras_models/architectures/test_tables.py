import keras
import numpy as np
from scipy.stats import norm

from keras_models.architectures import tables


def test_a_column_becomes_its_drawn_in_value_and_a_ramp_for_each_piece(random):
    x = np.float32(random.normal(0, 2, (50, 3)))
    model = keras.Model(rows := keras.Input([3]), tables.encoded_columns(rows, 5))
    encoded = np.reshape(model(x), (50, 3, 5))
    np.testing.assert_allclose(encoded[..., 0], np.arcsinh(2 * x) / 1.3, atol=1e-5)
    edges = 1.3 * norm.ppf(np.arange(1, 6) / 6)
    for piece in range(4):
        expected = np.interp(x, edges[piece : piece + 2], [-0.5, 0.5])
        np.testing.assert_allclose(encoded[..., piece + 1], expected, atol=1e-5)
    assert not np.allclose(model(x, training=True), model(x))
