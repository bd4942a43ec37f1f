"""A site's gate: what it masks, what it withholds, and that the totals are still right."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.screening import people_behind
from support.bare_sites import Sites
from tff_algos import runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.top_k import ExpertUpdates
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.query import build_query, select
from tff_algos.rounds.uploads import Mean, MeanByKey, PerClient, Sum
from tff_algos.runtime.backends.sites import masking
from tff_algos.runtime.backends.sites.blanking import MIN_PEOPLE_ALONE
from tff_algos.runtime.backends.sites.gate import Refusal
from tff_algos.runtime.backends.sites.hiding import WHOLE, Claim, Need, contributors

DEMANDS = {"hides_own_terms": True}
RANDOM = np.random.default_rng(0)
UPDATES = np.float32(RANDOM.normal(size=(4, 64)))
WEIGHTS = np.float32([1, 3, 4, 2])
FEW, MANY = 9, 10 * MIN_PEOPLE_ALONE


def build_mean(upload, spec, **options):
    aggregation = Aggregation(AggregationOptions(**options), 3, 10)
    process = upload.aggregator(aggregation).create(tff.types.tensorflow_to_type(spec), WEIGHT)
    marks = {"is_update": True, "is_weighted": True, "is_averaged": upload.is_averaged(aggregation)}

    @tff.federated_computation(*process.next.type_signature.parameter[1:])
    def mean(updates, weights):
        pair = upload.declare("model", tff.federated_zip((updates, weights)), **marks)
        return process.next(process.initialize(), *pair).result

    return mean


WEIGHT = tff.TensorType(np.float32)
MEAN = build_mean(Mean(), tf.TensorSpec([64]))
MEDIAN = build_mean(Mean(), tf.TensorSpec([64]), aggregation="median")


def averaging(count=3, updates=UPDATES, computation=MEAN, **options):
    return Sites(computation, {"update": updates[:count], "weight": WEIGHTS[:count]}, **options)


def mean_of(*clients):
    expected = np.average(UPDATES[[*clients]], 0, WEIGHTS[[*clients]])
    return pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("count", [2, 4])
def test_a_plain_mean_is_masked(count):
    sites = averaging(count)
    assert sites() == mean_of(*range(count))
    assert not any("sent" in answer for _, _, answer in sites.traffic)
    seeds = sites.traffic[-1][2]
    for site in sites.names:  # even with every seed, one site's vector is noise
        vector = sites.vectors(site)[0][WHOLE]
        (alone,) = masking.unmask(WHOLE, {site: vector}, seeds, [np.zeros(len(vector) - 1, int)])
        assert np.median(np.abs(alone)) > 2**55


@pytest.mark.parametrize("leaves_at", ["mask", "reveal"])
def test_a_sum_outlives_a_site_that_is_lost(leaves_at):
    sites = averaging()
    sites.is_gone = lambda site, body: site == "a" and body.get("step") == leaves_at
    assert sites() == (mean_of(1, 2) if leaves_at == "mask" else mean_of(0, 1, 2))
    assert sites.missing == ({0} if leaves_at == "mask" else set())


def test_a_vector_that_comes_late_can_not_be_unmasked():
    sites = averaging()

    def lose(site, answer):
        if site == "a" and "masked" in answer:
            raise TimeoutError

    sites.tamper = lose
    assert sites() == mean_of(1, 2)
    seeds = [answer for _, body, answer in sites.traffic if body.get("step") == "reveal"]
    assert all(revealed.keys() == {"b", "c"} for revealed in seeds) and len(seeds) == 2
    first, second = (attempt[WHOLE] for attempt in sites.vectors("b"))
    assert np.median(np.abs((first - second).view(np.int64))) > 2**55


def steps_of(sites):
    """Returns the requests that the site "b" has had since this was last called."""
    steps = [body.get("step", "pass") for site, body, _ in sites.traffic if site == "b"]
    sites.traffic.clear()
    return steps


def test_a_sum_that_is_as_expected_is_masked_at_once_with_new_keys():
    sites, vectors = averaging(), []
    assert sites() == mean_of(0, 1, 2) and steps_of(sites) == ["pass", "mask", "reveal"]
    for _ in range(2):
        assert sites() == mean_of(0, 1, 2)
        vector, seeds = sites.traffic[0][2]["early"]["masked"][WHOLE], sites.traffic[-1][2]
        vectors += masking.unmask(WHOLE, {"a": vector}, seeds, [np.zeros(len(vector) - 1, int)])
        assert steps_of(sites) == ["pass", "reveal"]
    assert np.median(np.abs(vectors[0] - vectors[1])) > 2**55


@pytest.mark.parametrize("change", ["restarts", "shrinks", "is lost"])
def test_a_sum_that_is_not_as_expected_is_masked_again(change):
    sites = averaging(2, people=[MANY, MANY], b=DEMANDS)
    assert sites() == mean_of(0, 1) and steps_of(sites)
    if change == "restarts":
        sites.start("a")
        assert sites() == mean_of(0, 1)
        assert steps_of(sites) == ["pass", "mask", "reveal"]
    elif change == "shrinks":
        sites.people_of[0] = sites.people_of[0][:FEW]
        with pytest.raises(runtime.ClusterError, match="No site may send"):
            sites()
        assert steps_of(sites) == ["pass"]
    else:
        sites.is_gone = lambda site, body: site == "a"
        assert not sites().any() and steps_of(sites) == ["pass"]


def test_a_site_that_restarts_in_a_sum_is_asked_again():
    sites, restarts = averaging(), iter([True])

    def restart(site, body):
        if site == "b" and body.get("step") == "mask" and next(restarts, False):
            sites.start("b")

    sites.is_gone = restart
    assert sites() == mean_of(0, 1, 2)


@pytest.mark.parametrize(
    "people, options, summed",
    [
        ([MANY, MANY, FEW], {}, [0, 1, 2]),
        ([MANY, FEW], {}, [0]),  # or the first site could subtract its own update
        ([MANY, [0, 1, 2, 3] * MANY], {}, [0]),  # people count, and not rows
        ([MANY, MANY], {"a": DEMANDS}, [0, 1]),
        ([MANY, FEW, MANY], {"c": {"max_examples": 1}}, [0]),
    ],
)
def test_a_small_or_demanding_site_needs_others_to_hide_it(people, options, summed):
    sites = averaging(len(people), people=people, **options)
    assert sites() == mean_of(*summed)
    assert sites.missing == set(range(len(people))) - set(summed)


def test_a_site_that_sends_zeros_hides_nobody():
    sites = averaging(updates=UPDATES * np.float32([[1], [0], [0], [0]]), a=DEMANDS)
    assert not sites().any()
    assert sites.vectors("a") == [{}]


@pytest.mark.parametrize("options", [{"people": [FEW]}, {"a": {"hides_updates": True}}])
def test_a_run_stops_if_no_update_may_ever_be_sent(options):
    with pytest.raises(runtime.ClusterError, match="No site may send its update"):
        averaging(1, **options)()


def test_a_robust_rule_sees_only_large_sites_and_a_demanding_site_refuses_it():
    sites = averaging(4, computation=MEDIAN, people=[MANY, MANY, MANY, MIN_PEOPLE_ALONE - 1])
    np.testing.assert_allclose(sites(), np.median(UPDATES[:3], axis=0))
    assert "sent" not in sites.traffic[-1][2]
    with pytest.raises(Refusal, match="only in a sum"):
        averaging(computation=MEDIAN, b=DEMANDS)()


@pytest.mark.parametrize("last, repeats", [(FEW, False), (MANY, True)])
def test_a_sum_is_not_repeated_without_a_small_site_even_after_a_restart(last, repeats, tmp_path):
    records = {site: {"record": tmp_path / site} for site in "abc"}
    assert averaging(people=[MANY, MANY, last], **records)() == mean_of(0, 1, 2)
    sites = averaging(people=[MANY, MANY, last], **records)
    sites.is_gone = lambda site, _: site == "c"
    assert sites() == (mean_of(0, 1) if repeats else pytest.approx(np.zeros(64)))


def test_no_site_can_work_out_a_term_of_too_few_people():
    for people in itertools.product([0, 1, 4, 5, 9], repeat=3):
        needs = [Need.FEW_PEOPLE if 0 < count < 5 else Need.NONE for count in people]
        claims = {
            n: Claim(needs[n], people[n], MIN_PEOPLE_ALONE * bool(people[n])) for n in range(3)
        }
        summed = contributors(claims)
        for knower in (None, *summed):
            assert sum(people[site] for site in summed if site != knower) not in range(1, 5)


@pytest.mark.parametrize("options", [{}, {"secure_sum": True}, {"aggregation": "median"}], ids=str)
def test_each_expert_is_hidden_on_its_own_and_clients_are_added_up_first(options):
    """The last site has two clients. Only the small site holds expert 3, and only the first 0."""
    keys = np.int32([[0, 1], [1, 3], [1, 2], [2, -1]])
    rows = UPDATES[:, :6].reshape(4, 2, 3)
    spec = ExpertUpdates(tf.TensorSpec([2], tf.int32), tf.TensorSpec([2, 3]))
    mean = build_mean(MeanByKey(keys=50, per_client=2), spec, **options)
    values = {"update": [*map(ExpertUpdates, keys, rows)], "weight": WEIGHTS}
    sites = Sites(mean, values, clients=[[0], [1], [2, 3]], people=[MANY, FEW, MANY, MANY])
    held, means = sites()
    shared = np.average([rows[0, 1], rows[1, 0], rows[2, 0]], 0, WEIGHTS[:3])
    if "aggregation" in options:
        shared = (rows[0, 1] + rows[2, 0]) / 2
    inside = np.average([rows[2, 1], rows[3, 0]], 0, WEIGHTS[2:])
    assert held.tolist() == [0, 1, 2]
    np.testing.assert_allclose(means, [rows[0, 0], shared, inside], atol=1e-5)
    if not options:  # a site sends only the experts that it holds
        assert sites.vectors("a")[0].keys() == {WHOLE, ("model", 0), ("model", 1)}
        assert sum(map(len, sites.vectors("a")[0].values())) < 20


def test_a_site_asks_for_every_key_if_one_is_the_choice_of_a_few():
    pick = tff.tensorflow.computation(lambda table, key: table[key])

    @tff.tensorflow.computation(tff.SequenceType(np.float32), tf.TensorSpec([1], tf.int32))
    def first(entries, _):
        return {"total": entries.get_single_element()}

    query = build_query(
        first,
        {"total": Sum()},
        distribute=lambda table, keys: select(keys, 3, table, pick),
        server_spec=tf.TensorSpec([3]),
    )
    keys = {"keys": np.int32([[0], [1], [0], [2]])}
    sites = Sites(query, keys, clients=[[0, 1], [2, 3]], people=[5, 5, 5, 4])
    assert sites(np.float32([1, 10, 100]))["total"] == 112
    asked = [[*answer["keys"].values()] for _, _, answer in sites.traffic if "keys" in answer]
    assert asked == [[[0, 1]], [None]]


SCORE = tff.tensorflow.computation(lambda _, x: {"own": x, "sum": x}, (), tf.float32)
SCORES = build_query(SCORE, {"own": PerClient(is_score=True), "sum": Sum(is_score=True)})


@pytest.mark.parametrize(
    "people, options, shown, total",
    [
        ([5, 5, 5], {}, [1, 10, 100], 111),
        ([5, 5, 4], {}, [1, 10, None], 11),  # the shown scores could be subtracted from the sum
        ([5, 5, 5], {"c": DEMANDS}, [1, 10, None], 11),
        ([5, 5, 5], {"b": DEMANDS, "c": DEMANDS}, [1, None, None], 111),
        ([3, 3, 3], {}, [None] * 3, 111),
        ([2, 2, 2], {}, [None] * 3, 0),
    ],
)
def test_scores_that_are_not_shown_are_summed_only_with_others_like_them(
    people, options, shown, total
):
    result = Sites(SCORES, {"score": np.float32([1, 10, 100])}, people=people, **options)(())
    assert (result["own"], result["sum"]) == (shown, total)


def test_a_cell_is_left_out_if_it_has_few_people_or_would_show_a_demanding_site():
    def screen(values, usages, people):
        counts = people_behind(np.concatenate(usages), np.concatenate(people))
        return runtime.Screened(counts, lambda is_rare: np.where(is_rare, 0, sum(values)))

    @tff.tensorflow.computation((), tf.TensorSpec([None], tf.int32))
    def count(_, labels):
        cells = tf.one_hot(labels, 4, dtype=tf.int32)
        return {"counts": tf.reduce_sum(cells, 0), "usage": cells > 0}

    labels = [np.repeat(np.int32(range(4)), counts) for counts in ([5, 6, 0, 0], [7, 0, 8, 9])]
    people = [range(11), [*range(15), *[15] * 9]]  # the last class is one person's
    query = build_query(count, {"counts": Sum(screen=screen)})
    assert Sites(query, {"y": labels}, people=people, a=DEMANDS)(())["counts"].tolist() == [
        12,
        0,
        8,
        0,
    ]


def test_a_masked_sum_is_exact_for_integers_and_nan_where_a_float_does_not_fit():
    terms = {
        site: [np.int64([-(2**60), 7]), np.float64([1e25, -3e-12]), np.float32([last])]
        for site, last in zip("ab", (1, np.inf), strict=True)
    }
    maskers = {site: masking.Masker(site) for site in terms}
    keys = {site: masker.public_key for site, masker in maskers.items()}
    sealed = {site: masker.begin(keys) for site, masker in maskers.items()}
    masked = {site: maskers[site].mask(WHOLE, terms[site], terms) for site in terms}
    seeds = maskers["a"].reveal({"b": sealed["b"]["a"]})
    counts, floats, faulty = masking.unmask(WHOLE, masked, seeds, terms["a"])
    assert counts.tolist() == [-(2**61), 14] and np.isnan(faulty).all()
    np.testing.assert_allclose(floats, [2e25, -6e-12], rtol=1e-9)
