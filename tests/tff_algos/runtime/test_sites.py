"""The back end for real sites, on small computations. Messages pass through their real bytes."""

import hashlib

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_algos import runtime
from tff_algos.aggregators.top_k import ExpertUpdates, TopKMeanFactory
from tff_algos.aggregators.trimmed import TrimmedMeanFactory
from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.sites import masking, wire
from tff_algos.runtime.backends.sites.driver import SitesBackend
from tff_algos.runtime.backends.sites.worker import Refusal, SiteWorker

VECTOR = tff.FederatedType(tff.TensorType(np.float32, [3]), tff.CLIENTS)
WEIGHT = tff.FederatedType(np.float32, tff.CLIENTS)


class Sites:
    """Three sites, of which `site_of` gives client n to number n. `values` are by handle kind."""

    names, minimum, withheld = ("a", "b", "c"), 2, ("private",)

    def __init__(self, computation, values, clip=None):
        self.computation, self.values, self.clip = computation, values, clip
        self.traffic, self.kept = [], {}
        self.tamper, self.is_gone = lambda site, answer: None, lambda site, body: False
        self.roots = {"method": lambda: computation}
        self.workers = {s: SiteWorker(s, 3, self.roots, self, Threads(1)) for s in self.names}

    def __call__(self, *shared):
        handles = [[runtime.ClientHandle(n, kind) for n in range(3)] for kind in self.values]
        self.backend = SitesBackend(self, dict(enumerate(self.names)), self.roots, self.clip)
        with runtime.serving(self.backend, None):
            return self.computation(*shared, *handles)

    def load(self, handle):
        return self.values[handle.kind][handle.client]

    def keep(self, client, state):
        self.kept[client] = state
        return hashlib.sha256(bytes([client])).hexdigest()

    def gather(self, tasks):
        found = {}
        for site, task in tasks.items():

            def ask(kind, body, site=site):
                if self.is_gone(site, body):
                    raise TimeoutError
                worker, body = self.workers[site], wire.decode(wire.encode(body))
                work = worker.run_pass if kind == "pass" else worker.secure_step
                answer = wire.decode(wire.encode(work(body)))
                self.traffic.append((site, body, answer))
                self.tamper(site, answer)
                return answer

            try:
                found[site] = task(ask)
            except TimeoutError:
                continue
        return found


@tff.federated_computation(VECTOR, WEIGHT)
def mean(updates, weights):
    return tff.federated_mean(updates, weights)


UPDATES = {"update": np.float32([[1, 0, 0], [0, 1, 0], [0, 0, 1]]), "weight": np.float32([1, 3, 4])}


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
def test_a_bad_update_is_left_out_with_its_weight(at, value, fault, monkeypatch):
    sites, warnings = Sites(mean, UPDATES, clip=1.0), []
    monkeypatch.setattr(SitesBackend, "_reject", lambda _, *given: warnings.append(given))

    def tamper(site, answer):
        for arrays in answer["sent"][2] if site == "c" else ():
            arrays[at] = value

    sites.tamper = tamper
    np.testing.assert_array_equal(sites(), [0.25, 0.75, 0])
    ((site, reason),) = warnings
    assert site == "c" and fault in reason


@pytest.mark.parametrize(
    "factory, expected",
    [(TopKMeanFactory(2), [0.25, 0.75, 0]), (TrimmedMeanFactory(0.5, experts=2), [0.5, 0.5, 0])],
)
def test_an_update_for_an_unknown_expert_is_left_out(factory, expected):
    rows = tff.tensorflow.computation(
        lambda update: ExpertUpdates(tf.constant([1]), update[None]), VECTOR.member
    )
    process = factory.create(rows.type_signature.result, WEIGHT.member)

    @tff.federated_computation(VECTOR, WEIGHT)
    def expert_means(updates, weights):
        return process.next(process.initialize(), tff.federated_map(rows, updates), weights).result

    def tamper(site, answer):
        for arrays in answer["sent"][2] if site == "c" else ():
            arrays[0] = np.int32([2])

    sites = Sites(expert_means, UPDATES)
    sites.tamper = tamper
    keys, means = sites()
    assert keys.tolist() == [1] and means.tolist() == [expected]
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
        most = tff.federated_value(rows - 1, tff.SERVER)
        chosen = tff.federated_select(keys, most, table, row)
        return tff.federated_sum(tff.federated_map(add, chosen))

    sites = Sites(total, {"keys": np.int32([[3], [0], [3]])})
    np.testing.assert_array_equal(sites(table), table[[3, 0, 3]].sum(axis=0))
    assert max(len(wire.encode(body)) for _, body, _ in sites.traffic) < 300


def test_rows_states_and_withheld_fields_stay_at_the_site():
    rows = tff.FederatedType(tff.TensorType(np.float32, [None]), tff.CLIENTS)

    @tff.tensorflow.computation(rows.member, VECTOR.member)
    def work(rows, state):
        total = tf.reduce_sum(rows)
        return {"each": 2 * rows, "total": total}, state + 1, {"private": total, "open": total}

    @tff.federated_computation(rows, VECTOR)
    def query(rows, states):
        own, states, sums = tff.federated_map(work, (rows, states))
        return own, states, tff.federated_sum(sums)

    sites = Sites(query, {"rows": [np.float32([7, 9])] * 3, "state": UPDATES["update"]})
    own, states, sums = sites()
    assert [(one["each"].size, one["total"]) for one in own] == [(0, 16)] * 3
    assert sums == {"private": 0, "open": 48}
    assert all(isinstance(one, runtime.KeptAtSite) for one in states)
    np.testing.assert_array_equal(sites.kept[1], [1, 2, 1])


def test_a_site_runs_only_what_it_builds_itself():
    worker = Sites(mean, UPDATES).workers["a"]
    for name in ({"builder": "os.system"}, {"root": "method", "path": ["__class__"]}):
        with pytest.raises(Refusal, match="no such computation"):
            worker.run_pass({"computation": {"arguments": [], "keywords": {}, "path": [], **name}})
    with pytest.raises(TypeError, match="can't be sent"):
        wire.encode(np.array([print]))


@pytest.mark.parametrize("leaves_at", [None, "deal", "mask", "reveal"])
def test_a_secure_sum_hides_each_site_and_outlives_one(leaves_at):
    counts = tff.FederatedType(tff.TensorType(np.int64, [64]), tff.CLIENTS)
    total = tff.federated_computation(lambda own: tff.federated_secure_sum_bitwidth(own, 8), counts)
    values = np.random.default_rng(0).integers(0, 256, (3, 64))
    sites = Sites(total, {"counts": values})
    sites.is_gone = lambda site, body: site == "b" and body.get("step", "") == leaves_at
    summed = [0, 2] if leaves_at in ("deal", "mask") else [0, 1, 2]
    np.testing.assert_array_equal(sites(), values[summed].sum(axis=0))
    vectors = [answer for _, body, answer in sites.traffic if body.get("step") == "mask"]
    assert len(vectors) == len(summed) and np.min(vectors) > 2**32
    passes = [answer for _, body, answer in sites.traffic if "step" not in body]
    assert not any(own for answer in passes for own in answer["sent"].values())


def test_a_site_never_gives_both_shares_of_another():
    maskers = {site: masking.Masker(site, 2, np.zeros(1, np.uint64)) for site in "abc"}
    keys = {site: own.public_keys for site, own in maskers.items()}
    dealt = {site: own.deal(keys) for site, own in maskers.items()}
    maskers["a"].mask({site: own["a"] for site, own in dealt.items()})
    with pytest.raises(ValueError, match="too few sites"):
        maskers["a"].reveal(["a"])
    maskers["a"].reveal(["a", "b", "c"])
    with pytest.raises(ValueError, match="out of turn"):
        maskers["a"].reveal(["a", "b"])


def test_an_array_is_sent_once_unless_the_receiver_has_lost_it():
    array, sent, received = np.arange(1000.0), wire.RecentArrays(), wire.RecentArrays()
    first, second = (wire.encode({"weights": (array,)}, sent) for _ in range(2))
    assert len(second) < 50
    for content in (first, second):
        np.testing.assert_array_equal(wire.decode(content, received)["weights"][0], array)
    with pytest.raises(wire.UnknownArray):
        wire.decode(second, wire.RecentArrays())
