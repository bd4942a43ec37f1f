"""The back end for real sites, on small computations. Messages pass through their real bytes."""

import contextlib
from unittest import mock

import msgpack
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from support.bare_sites import Sites
from tff_algos import runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.top_k import ExpertUpdates, TopKMeanFactory
from tff_algos.aggregators.trimmed import TrimmedMeanFactory
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.query import build_query, select
from tff_algos.rounds.uploads import Kept, Mean, MeanByKey, PerClient, Sum
from tff_algos.runtime.backends.sites import driver, wire
from tff_algos.runtime.backends.sites.driver import SitesBackend
from tff_algos.runtime.backends.sites.gate import Refusal
from tff_algos.runtime.backends.sites.uploads import Uploads

VECTOR = tff.FederatedType(tff.TensorType(np.float32, [3]), tff.CLIENTS)
WEIGHT = tff.FederatedType(np.float32, tff.CLIENTS)


def declared(upload, values, weights):
    return upload.declare(
        "model", tff.federated_zip((values, weights)), is_update=True, is_weighted=True
    )


@tff.federated_computation(VECTOR, WEIGHT)
def mean(updates, weights):
    return tff.federated_mean(*declared(Mean(), updates, weights))


UPDATES = {"update": np.float32([[1, 0, 0], [0, 1, 0], [0, 0, 1]]), "weight": np.float32([1, 3, 4])}


@pytest.mark.parametrize(
    "options", [{}, {"secure_sum": True}, {"aggregation": "median"}, {"noise_multiplier": 0.1}]
)
def test_the_runs_aggregators_work_on_clipped_updates(options):
    aggregation = Aggregation(AggregationOptions(update_clip=1, **options), 3, 4)
    process = aggregation.mean().create(VECTOR.member, WEIGHT.member)

    @tff.federated_computation(VECTOR, WEIGHT)
    def aggregate(updates, weights):
        return process.next(process.initialize(), *declared(Mean(), updates, weights)).result

    sites = Sites(aggregate, UPDATES, clip=1.0)
    simulated = aggregate([*UPDATES["update"]], [*UPDATES["weight"]])
    np.testing.assert_allclose(sites(), simulated, atol=0.3 if aggregation.private else 1e-6)
    assert not sites.backend.rejected_answers


def test_sites_give_the_weighted_mean():
    np.testing.assert_array_equal(Sites(mean, UPDATES)(), [0.125, 0.375, 0.5])


@pytest.mark.parametrize(
    "at, value, fault",
    [
        (0, np.float32([0, np.nan, 0]), "NaN or infinity"),
        (0, np.float32([0, 0, 1.1]), "longer than the clip"),
        (0, np.float32([0, 0]), "types or shapes"),
        (0, np.float64([0, 0, 1]), "types or shapes"),
        (0, "text", "types or shapes"),
        (1, np.array(-1, np.float32), "weight is negative"),
    ],
)
def test_a_bad_update_that_is_seen_is_left_out_with_its_weight(at, value, fault, monkeypatch):
    process = TrimmedMeanFactory(0).create(VECTOR.member, WEIGHT.member)

    @tff.federated_computation(VECTOR, WEIGHT)
    def seen_mean(updates, weights):
        return process.next(process.initialize(), *declared(Mean(), updates, weights)).result

    sites, warnings = Sites(seen_mean, UPDATES, clip=1.0), []
    monkeypatch.setattr(SitesBackend, "_warn", lambda _, message: warnings.append(message))

    def tamper(site, answer):
        for (arrays,) in answer["sent"] if site == "c" else ():
            arrays[at] = value

    sites.tamper = tamper
    np.testing.assert_array_equal(sites(), [0.5, 0.5, 0])
    (warning,) = warnings
    assert "site c" in warning and fault in warning


@pytest.mark.parametrize(
    "factory, expected",
    [(TopKMeanFactory(2), [0.25, 0.75, 0]), (TrimmedMeanFactory(0.5, experts=2), [0.5, 0.5, 0])],
)
@pytest.mark.parametrize("keys", [[2], [1, 1], [0, 1, -1]], ids=["unknown", "repeated", "too many"])
def test_an_update_with_wrong_keys_is_left_out(factory, expected, keys):
    @tff.tensorflow.computation(VECTOR.member)
    def rows(update):
        unsized = tf.compat.v1.placeholder_with_default
        return ExpertUpdates(unsized([1], [None]), unsized(update[None], [None, 3]))

    process = factory.create(rows.type_signature.result, WEIGHT.member)

    @tff.federated_computation(VECTOR, WEIGHT)
    def expert_means(updates, weights):
        pair = declared(MeanByKey(keys=2, per_client=2), tff.federated_map(rows, updates), weights)
        return process.next(process.initialize(), *pair).result

    def tamper(site, answer):
        for (arrays,) in answer["sent"] if site == "c" else ():
            arrays[:2] = np.int32(keys), np.full((len(keys), 3), 100, np.float32)

    sites = Sites(expert_means, UPDATES)
    sites.tamper = tamper
    held, means = sites()
    assert held.tolist() == [1] and means.tolist() == [expected]
    assert sites.backend.rejected_answers == 1


@pytest.mark.parametrize("rows", [4, 400])
def test_a_selection_sends_only_the_parts_that_a_client_asks_for(rows):
    table = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
    row = tff.tensorflow.computation(
        lambda table, key: table[key], tf.TensorSpec([rows, 3]), tf.int32
    )
    add = tff.tensorflow.computation(
        lambda rows: rows.reduce(tf.zeros(3), tf.add),
        tff.SequenceType(tff.TensorType(np.float32, [3])),
    )
    keys = tff.FederatedType(tff.TensorType(np.int32, [1]), tff.CLIENTS)

    @tff.federated_computation(tff.FederatedType(row.type_signature.parameter[0], tff.SERVER), keys)
    def total(table, keys):
        chosen = select(keys, rows, table, row)
        return tff.federated_sum(Sum().declare("rows", tff.federated_map(add, chosen)))

    sites = Sites(total, {"keys": np.int32([[3], [0], [3]])})
    np.testing.assert_array_equal(sites(table), table[[3, 0, 3]].sum(axis=0))
    assert max(len(wire.encode(body)) for _, body, _ in sites.traffic if "pass" in body) < 300

    for keys in ((rows,), ((1, 2),), (2**63,), ("1",)):

        def tamper(site, answer, keys=keys):
            if site == "c" and "keys" in answer:
                answer["keys"] = {index: [*keys] for index in answer["keys"]}

        sites.tamper = tamper
        np.testing.assert_array_equal(sites(table), table[[3, 0]].sum(axis=0))
        assert sites.backend.rejected_answers == 1


def test_a_computation_may_take_several_passes():
    double = tff.tensorflow.computation(lambda value: 2 * value)

    @tff.federated_computation(WEIGHT)
    def shifted_powers(value):
        powers = [value := tff.federated_map(double, value) for _ in range(8)]
        shift = tff.federated_broadcast(tff.federated_sum(Sum().declare("first", value)))
        shifted = [tff.federated_map(plus, (power, shift)) for power in powers]
        return tff.federated_sum(Sum().declare("second", tff.federated_zip(shifted)))

    sites = Sites(shifted_powers, {"weight": UPDATES["weight"]})
    for _ in range(3):
        assert sites() == shifted_powers([*UPDATES["weight"]])


ROWS = tff.FederatedType(tff.TensorType(np.float32, [None]), tff.CLIENTS)


def test_states_and_values_that_may_not_leave_stay_at_the_site():
    @tff.tensorflow.computation((), ROWS.member, VECTOR.member)
    def work(_, rows, state):
        total = tf.reduce_sum(rows)
        return {"rows": 2 * rows, "score": total, "state": state + 1, "bins": total, "sum": total}

    uploads = {"rows": PerClient(leaves_site=False), "score": PerClient(), "state": Kept()}
    uploads |= {"bins": Sum(leaves_site=False), "sum": Sum()}
    query = build_query(work, uploads)
    sites = Sites(query, {"rows": [np.float32([7, 9])] * 3, "state": UPDATES["update"]})
    result = sites(())
    assert [rows.size for rows in result["rows"]] == [0] * 3 and result["score"] == [16] * 3
    assert (result["bins"], result["sum"]) == (0, 48)
    assert all(isinstance(state, runtime.KeptAtSite) for state in result["state"])
    np.testing.assert_array_equal(sites.kept[1], [[1, 2, 1]])


total_of = tff.tensorflow.computation(lambda rows: tf.reduce_sum(rows))
as_keys = tff.tensorflow.computation(lambda rows: tf.cast([rows[0]], tf.int32))
plus = tff.tensorflow.computation(lambda first, second: first + second)


def totals(rows):
    return tff.federated_map(total_of, rows)


def select_by_undeclared_keys(rows):
    last, table = (tff.federated_value(np.int32(n), tff.SERVER) for n in (99, 0))
    chosen = tff.federated_select(
        tff.federated_map(as_keys, rows),
        last,
        table,
        tff.tensorflow.computation(lambda table, key: table + key),
    )
    first = tff.tensorflow.computation(lambda entries: entries.get_single_element())
    return tff.federated_sum(Sum().declare("a", tff.federated_map(first, chosen)))


@pytest.mark.parametrize(
    ("leak", "reason"),
    [
        (lambda rows: tff.federated_sum(totals(rows)), "does not declare"),
        (totals, "does not declare"),
        (select_by_undeclared_keys, "does not declare"),
        (
            lambda rows: tff.federated_map(plus, (Sum().declare("a", totals(rows)), totals(rows))),
            "does not declare",
        ),
        (lambda rows: Sum().declare("a", totals(rows)), "'a', which is declared as summed"),
        (lambda rows: tff.federated_sum(Kept().declare("a", totals(rows))), "declared as kept"),
        (lambda rows: PerClient().declare("a", rows), "'a', whose size is not fixed"),
    ],
)
def test_nothing_leaves_a_site_except_as_it_is_declared(leak, reason, monkeypatch):
    sites = Sites(tff.federated_computation(leak, ROWS), {"rows": [np.float32([7, 9])] * 3})
    with pytest.raises(runtime.ClusterError, match=reason):
        sites()
    # A site does not rely on the coordinator's check.
    unchecked = Uploads({}, [], [], [], [], [], [])
    monkeypatch.setattr(driver, "Uploads", mock.Mock(of=lambda _: unchecked))
    with pytest.raises(Refusal, match=reason):
        sites()
    assert not sites.traffic


@runtime.registered
def build_scaled_sum(spec, *, factor):
    step = tff.tensorflow.computation(lambda _, rows: {"sum": factor * rows}, (), spec)
    return build_query(step, {"sum": Sum()})


def test_a_site_runs_only_what_it_builds_itself():
    for build, error in ((build_scaled_sum, None), (build_scaled_sum.__wrapped__, "has no name")):
        sites = Sites(mean, {"update": UPDATES["update"]})
        sites.computation = build(tf.TensorSpec([3]), factor=2.0)
        with (
            pytest.raises(runtime.ClusterError, match=error) if error else contextlib.nullcontext()
        ):
            assert sites(())["sum"].tolist() == [2, 2, 2]
    for name in ({"builder": "os.system"}, {"method": "__class__"}, {"value": 1}):
        with pytest.raises(Refusal, match="no such computation"):
            sites.workers["a"].run_pass({"computation": {"arguments": [], "keywords": {}, **name}})
    with pytest.raises(TypeError, match="can't be sent"):
        wire.encode(np.array([print]))


def test_an_array_is_sent_once_unless_the_receiver_has_lost_it():
    array, sent, received = np.arange(1000.0), wire.RecentArrays(), wire.RecentArrays()
    first, second = (wire.encode({"weights": (array,)}, sent) for _ in range(2))
    assert len(second) < 50
    for content in (first, second):
        np.testing.assert_array_equal(wire.decode(content, received)["weights"][0], array)
    with pytest.raises(wire.UnknownArray):
        wire.decode(second, wire.RecentArrays())


@pytest.mark.parametrize("layout", [["(1,,)f4", [1]], ["<f4", [2**63]], [[()], [1]], ["|O", [1]]])
def test_an_array_that_is_wrongly_described_is_malformed(layout):
    with pytest.raises(wire.Malformed):
        wire.decode(msgpack.packb({wire._ARRAY: [*layout, bytes(4), None]}))
