import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from tff_algos.rounds.query import build_query, select
from tff_algos.rounds.uploads import PerClient, Sum

ROWS = [np.float64([1e-9, 2]), np.float64([-3e15]), np.float64([3e15]), np.float64([])]


@tff.tensorflow.computation(tf.float64, tf.TensorSpec([None], tf.float64))
def scaled(factor, rows):
    return {"moments": (tf.size(rows), factor * tf.reduce_sum(rows)), "rows": factor * rows}


@pytest.mark.parametrize("secure_sum", [False, True])
def test_a_query_returns_totals_and_each_clients_values(secure_sum):
    query = build_query(scaled, {"moments": Sum(), "rows": PerClient()}, secure_sum=secure_sum)
    result = query(2.0, ROWS)
    assert result["moments"][0] == 4
    assert result["moments"][1] == pytest.approx(4 + 2e-9, abs=1e-11 if secure_sum else 1)
    assert [rows.tolist() for rows in result["rows"]] == [(2 * rows).tolist() for rows in ROWS]
    assert ("federated_secure_sum" in str(query.to_building_block())) == secure_sum


@pytest.mark.parametrize("last", [np.nan, np.inf, 1e20, 6e10], ids=str)
def test_a_secure_sum_that_cannot_hold_its_total_is_nan(last):
    step = tff.tensorflow.computation(lambda _, x: {"sums": (x, tf.ones([]))}, (), tf.float32)
    query = build_query(step, {"sums": Sum()}, secure_sum=True)
    total, count = query((), [6e10, 6e10, float(last)])["sums"]
    assert np.isnan(total) and count == 3
    assert query((), [-3e10, 1e10])["sums"][0] == pytest.approx(-2e10)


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
