import json
import types

import numpy as np
import pytest
import tensorflow as tf

from tfx_artifacts.server.rest import decode
from tfx_artifacts.server.signature import Input, RequestError, Signature

IMAGES = [[[0, 255]], [[7, 8]]]


def images_in(body, check_rows=lambda rows: None):
    signature = Signature(
        "", {"inputs": Input("inputs", tf.uint8, (1, 2))}, [], ["inputs"], None, None
    )
    model = types.SimpleNamespace(signature=lambda _: signature, values_per_row=2)
    return decode(json.dumps(body).encode(), model, check_rows).inputs["inputs"]


@pytest.mark.parametrize(
    "body",
    [
        {"instances": IMAGES},
        {"instances": [{"inputs": image} for image in IMAGES]},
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


def test_the_rows_of_a_large_body_are_counted_before_it_is_parsed(monkeypatch):
    counts = []
    images_in({"instances": IMAGES * 5000, "note": '\\",' * 5000 + "\\"}, counts.append)
    assert counts == [9_999, 10_000]  # first a lower bound, without the commas in text

    def refuse(rows):
        raise RequestError(f"{rows} rows")

    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(RequestError, match="9998 rows"):
        images_in({"instances": IMAGES * 5000}, refuse)
