import threading
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from support.conformance import FLOATS, VALUES, add
from tff_algos import runtime
from tff_algos.runtime.engine import interpreter

VECTORS = tff.FederatedType(tff.TensorType(np.float32, [3]), tff.CLIENTS)
total = tff.federated_computation(tff.federated_sum, VECTORS)


def test_neither_workers_nor_finishing_order_change_a_bit(random):
    values = (random.normal(size=(37, 3)) * 10.0 ** random.integers(-6, 6, (37, 1))).astype(
        np.float32
    )

    def slow(value):
        time.sleep(np.random.default_rng().random() / 300)
        return value

    sums = set()
    for workers in (1, 2, 5):
        with runtime.using(runtime.LocalRuntime(workers)):
            sums.add(total([lambda value=value: slow(value) for value in values]).tobytes())
    assert len(sums) == 1
    np.testing.assert_allclose(
        np.frombuffer(sums.pop(), np.float32), values.sum(0, np.float64), rtol=1e-5
    )


def test_clients_run_side_by_side():
    both = threading.Barrier(2, timeout=60)
    with runtime.using(runtime.LocalRuntime(2)):
        assert total([lambda: np.float32([both.wait(), 0, 0])] * 2)[0] == 1


def test_each_client_is_loaded_once_for_all_aggregates_and_then_freed():
    loaded, most_alive = [], 0

    def load():
        nonlocal most_alive
        value = tf.ones([3])
        loaded.append(weakref.ref(value))
        most_alive = max(most_alive, sum(ref() is not None for ref in loaded))
        return value

    @tff.federated_computation(VECTORS)
    def three(values):
        doubled = tff.federated_map(add, (values, values))
        return tff.federated_sum(doubled), tff.federated_mean(values), tff.federated_max(doubled)

    with runtime.using(runtime.LocalRuntime(2)):
        assert three([load] * 200)[0][0] == 400
    assert len(loaded) == 200
    assert most_alive <= 4


def test_a_value_used_in_two_passes_is_computed_once():
    draw = tff.tensorflow.computation(lambda _: tf.random.uniform([]), np.float32)
    subtract = tff.tensorflow.computation(lambda a, b: a - b)

    @tff.federated_computation(FLOATS)
    def centred(values):
        drawn = tff.federated_map(draw, values)
        mean = tff.federated_broadcast(tff.federated_mean(drawn))
        return tff.federated_map(subtract, (drawn, mean))

    found = centred(VALUES)
    assert abs(sum(found)) < 1e-5 < np.std(found)


def test_a_sink_gets_each_result_before_the_next_client_is_loaded():
    events = []
    double = tff.federated_computation(
        lambda values: tff.federated_map(add, (values, values)), FLOATS
    )
    loaders = [lambda v=v: events.append("load") or v for v in (1.0, 2.0)]
    with runtime.using(runtime.LocalRuntime(1)):
        kept = runtime.stream(lambda at, value: events.append(value) or at, double, loaders)
        assert double([1.0]) == [2.0]
    assert (events, kept) == (["load", 2.0, "load", 4.0], [0, 1])


def test_a_graph_is_imported_once_whatever_the_cohort(monkeypatch):
    imports, original = [], interpreter.Graph._import
    monkeypatch.setattr(
        interpreter.Graph, "_import", lambda self: imports.append(self) or original(self)
    )
    triple = tff.tensorflow.computation(lambda value: value * 3.125, np.float32)
    once = tff.federated_computation(lambda values: tff.federated_map(triple, values), FLOATS)
    twice = tff.federated_computation(lambda values: once(once(values)), FLOATS)
    for size in (1, 5, 2):
        once(VALUES[:size]), twice(VALUES[:size])
    assert len(imports) == 1


def test_a_mapped_function_may_capture_an_outer_value():
    @tff.federated_computation(np.float32, FLOATS)
    def shift(offset, values):
        return tff.federated_map(
            tff.federated_computation(lambda v: add(v, offset), np.float32), values
        )

    assert shift(3.0, [1.0, 2.0]) == [4.0, 5.0]


def test_a_list_of_batches_of_any_length_is_a_dataset():
    @tff.tensorflow.computation(tff.SequenceType(tff.TensorType(np.int32, [None])))
    def digits(batches):
        return batches.unbatch().reduce(0, lambda number, digit: 10 * number + digit)

    assert (digits([[1, 2], [3, 4], [5]]), digits([])) == (12345, 0)


def test_sequence_sum_adds_the_elements():
    assert tff.federated_computation(tff.sequence_sum, tff.SequenceType(np.int32))([1, 2, 4]) == 7


def test_a_missing_intrinsic_is_named_before_any_client_runs():
    integers = tff.FederatedType(np.int32, tff.CLIENTS)
    modular = tff.backends.mapreduce.federated_secure_modular_sum
    secure = tff.federated_computation(lambda values: modular(values, 9), integers)
    with pytest.raises(
        runtime.UnsupportedComputationError, match=r"federated_secure_modular_sum.*--runtime tff"
    ):
        secure([pytest.fail])


@pytest.mark.parametrize(
    ("intrinsic", "limit"), [(tff.federated_secure_sum, 7), (tff.federated_secure_sum_bitwidth, 3)]
)
def test_a_secure_sum_adds_integers_within_its_limit(intrinsic, limit):
    pairs = tff.FederatedType((np.int32, np.int32), tff.CLIENTS)
    secure = tff.federated_computation(lambda values: intrinsic(values, limit), pairs)
    assert secure([(7, 0), (7, 2)]) == (14, 2)
    for outside in (8, -1):
        with pytest.raises(ValueError, match="outside 0 to 7"):
            secure([(1, 1), (1, outside)])


def test_a_failing_client_stops_the_round_and_leaves_the_runtime_usable():
    with pytest.raises(ZeroDivisionError):
        total([np.ones(3), lambda: 1 / 0, np.ones(3)])
    assert total([np.ones(3)] * 3)[0] == 3


def test_arguments_that_do_not_fit_are_refused():
    with pytest.raises(TypeError, match=r"float32\[3\].*\(2,\)"):
        total([np.ones(2)])
    with pytest.raises(ValueError, match="differ in length"):
        tff.federated_computation(lambda a, b: tff.federated_mean(a, b), FLOATS, FLOATS)(
            [1.0], [1.0, 2.0]
        )


def test_threads_can_share_a_graph_that_adds_large_tensors():
    @tff.tensorflow.computation(np.float32)
    def large(value):
        row = tf.fill([2**23], value)
        parts = [tf.reverse(tf.math.cumsum(row * n), [0]) for n in range(1, 9)]
        return tf.add_n(parts)[-1]

    each = tff.federated_computation(lambda values: tff.federated_map(large, values), FLOATS)
    with runtime.using(runtime.LocalRuntime(2)):
        assert each([np.float32(n) for n in range(4)]) == [0, 36, 72, 108]
