import keras
import numpy as np
import pytest
from scipy import stats

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import flatten
from keras_models.experts.routing import CommonExpert
from pipelines.options.registry import METHODS
from support import models
from tff_algos import DdomeOptions, LocalOptions
from tff_algos.aggregators.factory import Aggregation
from tff_algos.baselines.fedavg import proximal_update
from tff_algos.client.context import RoundConfig
from tff_algos.core import noise
from tff_algos.methods.ddome.extensions.privacy import FixedExpertsRound
from tff_algos.methods.ddome.process import DdomeProcess, initial_mixture
from tff_algos.methods.lss import LssOptions, superior_soup
from tff_algos.options.person_privacy import noisy_steps, person_defaults
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.process import Process
from tff_algos.templates.averaging import AveragingRound, supervised_update

RATE, CLIP, NOISE, PEOPLE = 0.3, 1.5, 2.0, {0: 5.0, 1: 12.0}
OPTIONS = {"adapt": False, "class_weights": (), "strategy": "auto", "gradient_clip": CLIP}
OPTIONS["logit_adjustment"] = None
OPTIONS |= {"sampling_rate": 0.5, "local_epochs": 3, "steps_per_epoch": 0}


def config(**local):
    options = AggregationOptions(noise_multiplier=NOISE, privacy_unit="person", sampling_rate=0.5)
    local = LocalOptions(learning_rate=RATE, gradient_clip=CLIP, **local)
    return RoundConfig(local, 0, aggregation=Aggregation(options), people=PEOPLE)


def build(model, update=supervised_update, **local):
    return Process(AveragingRound(Network(model), update), config(**local))


def member(process, rows, people, id=0):
    return {**process.client(rows, id=id), "people": np.int32(people)}


@pytest.fixture
def coins(monkeypatch):
    """Takes the noise away, and replaces each step's coins by the next list in this one."""
    planned = []

    def words(count):
        if planned and count == len(planned[0]):
            return np.where(planned.pop(0), np.uint64(0), np.uint64(2**64 - 1))
        return np.full(count, 2**63, np.uint64)

    monkeypatch.setattr(noise, "words", words)
    return planned


def test_the_noise_is_gaussian_and_the_coins_are_uniform():
    assert stats.kstest(noise.gaussian(3, (200, 500)).ravel() / 3, "norm").pvalue > 1e-9
    assert stats.kstest(noise.uniform(100_000), "uniform").pvalue > 1e-9


def test_a_round_is_dp_sgd_on_the_people_drawn_with_public_weights(coins):
    def update(network, weights, context):
        return proximal_update(network, weights, context, mu=0.5)

    process = build(models.tiny(), update, weight_decay=0.1)
    start, (x, y) = process.initialize(), models.rows(9, 0)
    people, drawn = np.array([7, 2, 7, 4, 2, 7, 9, 4, 7]), np.bool_([[1, 0, 1, 1], [0, 1, 1, 0]])
    first = weights = start.model.trainable
    for batch in drawn:
        terms = [(1 - RATE * 0.5, weights), (RATE * 0.5, first)]
        terms.append((-RATE * 0.1, [w * (w.ndim > 1) for w in weights]))
        for person in np.unique(people)[batch]:
            rows = x[people == person], y[people == person]
            gradient = models.gradient(
                lambda w, rows=rows: models.cross_entropy(rows[1], models.logits(w, rows[0])),
                weights,
            )
            share = min(1, CLIP / np.linalg.norm(np.concatenate([*map(np.ravel, gradient)])))
            terms.append((-RATE * share / (0.5 * PEOPLE[0]), gradient))
        weights = models.combine(*terms)
    idle = first
    for _ in drawn:  # a client without rows takes the same steps, and keeps its weight
        decayed = [w * (w.ndim > 1) for w in idle]
        idle = models.combine((1 - RATE * 0.5, idle), (RATE * 0.5, first), (-RATE * 0.1, decayed))

    coins.extend(drawn)
    cohort = [member(process, (x, y), people), member(process, models.rows(0, 0), [], id=1)]
    output = process.next(start, cohort)
    expected = models.combine((5 / 17, weights), (12 / 17, idle))
    models.assert_close(output.state.model.trainable, expected, 1e-4)
    assert output.metrics == process.next(start, []).metrics


def test_each_client_adds_fresh_noise_of_the_stated_deviation_even_to_rows_of_nan():
    process = build(models.tiny(hidden=2000), steps_per_epoch=1)
    start, (x, y) = process.initialize(), models.rows(3, 0)
    client = member(process, (x * np.nan, y), range(3))
    moved = [flatten(process.next(start, [client]).state.model) for _ in range(3)]
    steps = np.array(moved) - flatten(start.model)
    deviation = RATE * NOISE * CLIP / (0.5 * PEOPLE[0])
    np.testing.assert_allclose(np.std(steps, axis=1), deviation, rtol=0.04)
    np.testing.assert_allclose(np.corrcoef(steps), np.eye(3), atol=0.05)


def test_lss_draws_as_many_batches_as_are_charged(coins):
    def update(network, weights, context):
        options = LssOptions(pool_size=2, lambda_scale="none")
        return superior_soup(network, weights, context, options)

    process = build(models.tiny(), update, local_epochs=3)
    coins.extend([[True] * 7] * 20)
    process.next(process.initialize(), [member(process, models.rows(7, 0), range(7))])
    assert 20 - len(coins) == noisy_steps(OPTIONS | {"method": "lss", "pool_size": 2}) == 12


def test_a_step_that_reads_rows_outside_the_loop_is_refused():
    def update(network, weights, context):
        return supervised_update(network, weights, context.hold_out(0.1)[0])

    with pytest.raises(InputError, match="outside the training loop"):
        build(models.tiny(), update)
    with pytest.raises(InputError, match="batch norm"):
        build(models.tiny(extra=[keras.layers.BatchNormalization()]))


def test_every_method_is_counted_or_refused_with_its_own_reason():
    repeats = {"pool_size": 2, "snapshots": 3, "ingredients": 4}
    counted = {}
    for method in [*METHODS, "mine"]:
        try:
            counted[method] = noisy_steps(OPTIONS | repeats | {"method": method})
        except InputError as error:
            assert ("can't tell" in str(error)) == (method == "mine")
    assert [counted[name] for name in ("fedavg", "lss", "swa", "soups")] == [6, 12, 18, 24]
    for unsound in (
        {"adapt": True},
        {"logit_adjustment": True},
        {"gradient_clip": 0},
        {"soup": "greedy"},
    ):
        with pytest.raises(InputError, match=next(iter(unsound))):
            noisy_steps(OPTIONS | repeats | {"method": "soups"} | unsound)


def test_the_default_rate_falls_as_the_noise_grows():
    def rate(people, **given):
        return person_defaults({"epsilon": "4", **given}, people)["learning_rate"]

    usual = rate([200] * 4)
    assert rate([400] * 4) == pytest.approx(2 * usual, rel=0.05)
    assert rate([50] * 16) == pytest.approx(usual / 2, rel=0.05)
    assert rate([200] * 4, rounds="400") == pytest.approx(usual / 2, rel=0.05)
    assert rate([200] * 4, epsilon=1) < usual / 3
    assert rate([1e6] * 4) == rate([1e7] * 4)
    assert "learning_rate" not in person_defaults({"epsilon": 4, "optimizer": "adam"}, [200])


def test_a_ddome_client_trains_the_same_experts_whatever_its_rows():
    training, options = config(), DdomeOptions(experts=2, top_k=2, mix=True)
    predictor, model = initial_mixture([models.tiny()] * 2, models.tiny(), options, training)
    common = CommonExpert.fit(predictor.common, models.rows(30, 9)[0])
    process = DdomeProcess(FixedExpertsRound(predictor, model, options), training, common)
    start = process.initialize()
    for rows in (0, 6):
        for anchor, trained in ((None, [True, True]), (1, [False, True])):
            client = process.client(models.rows(rows, 0), id=0, anchor=anchor)
            output = process.next(start, [{**client, "people": np.arange(rows, dtype=np.int32)}])
            moved = output.state.model.experts.trainable[0] != start.model.experts.trainable[0]
            assert np.all(moved, axis=(1, 2)).tolist() == trained
            assert output.metrics["load_0"] == (anchor is None)


def test_constraints_hold_after_each_noisy_step():
    def update(network, weights, context):
        trained = supervised_update(network, weights, context)
        first, bias, kernel, *rest = trained.weights.trainable
        # The server constrains the kernel too, so the first bias shows what the client had.
        shown = first, 0 * bias + keras.ops.min(kernel), kernel, *rest
        return trained._replace(weights=trained.weights._replace(trainable=shown))

    layer = keras.layers.Dense(models.HIDDEN, kernel_constraint=keras.constraints.NonNeg())
    process = build(models.tiny(extra=[layer]), update)
    output = process.next(process.initialize(), [member(process, models.rows(3, 0), range(3))])
    models.assert_close(output.state.model.trainable[1], np.zeros(models.HIDDEN))
