import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from tff_algos.rounds.query import build_query, select
from tff_algos.rounds.uploads import PerClient, Sum

ROWS = [np.float64([1, 2]), np.float64([2]), np.float64([])]


@tff.tensorflow.computation(tf.float64, tf.TensorSpec([None], tf.float64))
def scaled(factor, rows):
    return {"moments": (tf.size(rows), factor * tf.reduce_sum(rows)), "rows": factor * rows}


def test_a_query_returns_totals_and_each_clients_values():
    result = build_query(scaled, {"moments": Sum(), "rows": PerClient()})(2.0, ROWS)
    assert result["moments"] == (3, pytest.approx(10))
    assert [rows.tolist() for rows in result["rows"]] == [(2 * rows).tolist() for rows in ROWS]


def test_a_result_that_is_not_declared_is_refused():
    with pytest.raises(InputError, match=r"\['moments', 'rows'\], but the declared ones are"):
        build_query(scaled, {"moments": Sum()})


def test_a_query_may_send_each_client_only_what_it_selects():
    table, keys_spec = np.float32([1, 10, 100]), tf.TensorSpec([2], tf.int32)
    pick = tff.tensorflow.computation(lambda table, key: table[key])

    @tff.tensorflow.computation(tff.SequenceType(np.float32), keys_spec)
    def add(entries, _):
        return {"total": entries.reduce(0.0, tf.add)}

    query = build_query(
        add,
        {"total": PerClient()},
        distribute=lambda table, keys: select(keys, 3, table, pick),
        server_spec=tf.TensorSpec([3]),
    )
    assert query(table, [[0, 1], [2, 2]])["total"] == [11, 200]
