import json
import types

import numpy as np
import pytest
import tensorflow as tf

from tfx_artifacts.server.errors import RequestError
from tfx_artifacts.server.json_tensors import decode
from tfx_artifacts.server.loaded import Input, Signature

IMAGES = [[[0, 255]], [[7, 8]]]


def images_in(body):
    signature = Signature("", {"inputs": Input("inputs", tf.uint8, (1, 2))}, [], ["inputs"], None)
    model = types.SimpleNamespace(signature=lambda _: signature)
    return decode(json.dumps(body).encode(), model).inputs["inputs"]


@pytest.mark.parametrize(
    "body",
    [
        {"instances": IMAGES},
        {"instances": [{"inputs": one} for one in IMAGES]},
        {"inputs": IMAGES},
        {"inputs": {"inputs": IMAGES}},
    ],
)
def test_a_lone_input_needs_no_name(body):
    np.testing.assert_array_equal(images_in(body), np.uint8(IMAGES), strict=True)


@pytest.mark.parametrize("pixel", [256, -1, 0.5, None])
def test_a_pixel_is_never_wrapped_or_rounded(pixel):
    with pytest.raises(RequestError, match=f"from 0 to 255, not {json.dumps(pixel)}"):
        images_in({"instances": [[[0, pixel]]]})
