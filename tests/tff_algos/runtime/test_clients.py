import copy
import functools
import pickle
import threading

import numpy as np
import pytest
import tensorflow_federated as tff

from support.conformance import FLOATS, add
from support.handles import Store, centre, handles
from tff_algos import runtime
from tff_algos.runtime.backends import ray_cluster
from tff_algos.runtime.contexts import CallOptions

total = tff.federated_computation(tff.federated_sum, FLOATS)
double = tff.federated_computation(lambda values: tff.federated_map(add, (values, values)), FLOATS)


def test_handles_loaders_and_values_mix_in_one_cohort():
    with runtime.serving(Store(), None):
        assert total([runtime.ClientHandle(4, "rows"), lambda: 2.0, 1.0]) == 7


def test_a_handle_without_a_store_is_refused():
    with pytest.raises(RuntimeError, match="inside `serving"):
        total(handles(1))


def test_only_loading_and_the_sink_count_as_client_work():
    with runtime.serving(Store(), None):
        assert runtime.stream(lambda *_: runtime.in_client_work(), double, handles(2)) == [True] * 2
    assert not runtime.in_client_work()


def test_a_missing_client_is_left_out_of_every_pass_and_is_not_asked_again():
    store = Store(unavailable={1})
    with runtime.serving(store, None), runtime.missing_clients() as missing:
        assert runtime.stream(lambda at, value: (at, value), centre, handles(4)) == [
            (0, pytest.approx(0 - 5 / 3)),
            None,
            (2, pytest.approx(6 - 5 / 3)),
            (3, pytest.approx(9 - 5 / 3)),
        ]
    assert missing == {1}
    assert store.loaded.count(1) == 1


def test_a_cohort_that_is_all_missing_sums_to_zero():
    with runtime.serving(Store(unavailable={0, 1}), None):
        assert total(handles(2)) == 0


def test_a_mean_leaves_out_the_weight_of_a_client_that_goes_missing_in_a_later_pass():
    @tff.federated_computation(FLOATS, FLOATS)
    def late_mean(values, weights):
        shift = tff.federated_broadcast(tff.federated_sum(weights))
        return tff.federated_mean(tff.federated_map(add, (values, shift)), weights)

    with runtime.serving(Store(unavailable={2}), None):
        assert late_mean(handles(3), [1.0, 1.0, 2.0]) == 4.5


def test_a_stream_inside_a_stream_leaves_the_outer_sink_in_place():
    def both():
        return runtime.stream(lambda *_: "inner", double, [1.0]), double([1.0])

    assert runtime.stream(lambda *_: "outer", both) == (["inner"], ["outer"])


def test_server_map_runs_in_parallel_and_is_not_client_work():
    both, working = threading.Barrier(2, timeout=60), []

    def batches(number):
        both.wait()
        working.append(runtime.in_client_work())
        yield number

    first = tff.tensorflow.computation(
        lambda rows, offset: rows.get_single_element() + offset,
        tff.SequenceType(np.int32),
        np.int32,
    )
    with runtime.using(runtime.LocalRuntime(2)):
        assert runtime.server_map(first, [(batches(1), 10), (batches(2), 20)]) == [11, 22]
    assert working == [False, False]


class InProcessRay:
    """Stands in for the module `ray`. It runs each task at once, on pickled copies."""

    cloudpickle = pickle

    def remote(self, *arguments, **settings):
        if settings:
            return lambda function: self
        result, carried = ray_cluster.run_task(*pickle.loads(pickle.dumps(arguments)))
        return functools.partial(pickle.loads, pickle.dumps(result)), carried

    def options(self, **_):
        return self

    def nodes(self):
        return [{"Alive": True, "Resources": {"CPU": 4}}]

    def put(self, value):
        return value

    def get(self, reference):
        return reference()

    def wait(self, references):
        return references[-1:], references[:-1]


def test_ray_tasks_give_the_bits_and_the_missing_clients_of_threads(monkeypatch):
    monkeypatch.setattr(ray_cluster, "_Stored", lambda proto: functools.partial(copy.copy, proto))
    on_blocks, reopen = runtime.LocalRuntime(1), functools.partial(Store, unavailable={0, 1, 6})
    monkeypatch.setattr(on_blocks, "_backend", lambda _: ray_cluster.RayBackend(InProcessRay()))
    missing = set()
    found = on_blocks.run(
        centre, handles(9), CallOptions(reopen=reopen, report_missing=missing.update)
    )
    with runtime.serving(reopen(), None):
        assert found == centre(handles(9))
    assert missing == {0, 1, 6}
