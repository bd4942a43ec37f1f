"""Asks simulated clients for the sums of their encoded columns."""

from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Tensors
from tff_algos.core.tracing import reusable
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import Sum


def build_column_sums(rows_spec: Any) -> tff.Computation:
    """`(<>@SERVER, {<x, y>}@CLIENTS -> <rows=int32@SERVER, sums=float64[columns]@SERVER>)`"""

    @reusable((), (), rows_spec)
    def add_up(_: tuple[()], __: tuple[()], rows: Tensors) -> dict[str, tf.Tensor]:
        x = tf.cast(rows[0], tf.float64)
        return {"rows": tf.shape(x)[0], "sums": tf.reduce_sum(x, axis=0)}

    return build_query(add_up, dict.fromkeys(("rows", "sums"), Sum(leaves_site=False)))
