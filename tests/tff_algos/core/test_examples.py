import numpy as np
import pytest
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from support import models
from tff_algos.core.examples import make_client

X, Y = models.rows(6, 0)
ONE_HOT = np.eye(models.CLASSES, dtype=np.float32)[Y]


@pytest.fixture(scope="module")
def network():
    return Network(models.tiny())


@pytest.mark.parametrize("labels", [Y, Y[:, None], np.float64(Y), ONE_HOT, ONE_HOT > 0])
def test_every_spelling_of_the_labels_gives_the_same_client(labels, network):
    rows = tf.data.Dataset.from_tensor_slices((X, labels))
    for data in ((X, labels), rows, rows.batch(models.CLASSES), rows.batch(4)):
        client = make_client(data, 1, network)
        models.assert_same((client["x"], client["y"]), (X, Y))
    assert make_client(rows.take(0), 1, network)["y"].shape == [0]


@pytest.mark.parametrize(
    "labels",
    [Y / 2, Y - 1, Y + 1, Y[:-1], Y * np.nan, ONE_HOT * 0.9, ONE_HOT[:, :2], Y.astype(str)],
)
def test_labels_that_name_no_class_are_refused(labels, network):
    with pytest.raises(InputError, match="class"):
        make_client((X, labels), 1, network)


def test_a_text_id_is_the_start_of_its_sha256(network):
    assert make_client((X, Y), "abc", network)["id"] == 0xBA7816BF8F01CF
