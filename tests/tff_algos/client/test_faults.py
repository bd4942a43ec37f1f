import numpy as np
import pytest
import tensorflow as tf
import tree

from keras_models.core.network import Network
from support import methods, models
from tff_algos import LocalOptions
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig, draw_fault
from tff_algos.options.rounds import AggregationOptions, FaultOptions
from tff_algos.rounds.process import Process
from tff_algos.templates.averaging import AveragingRound

FAULTS = FaultOptions(client_dropout=0.3, stragglers=0.4, corrupt_clients=0.25, corrupt_scale=4)
CLIP, RATE = 1.5, 0.1


def fates(rounds, clients, seed=0):
    def one(at):
        fault = draw_fault(FAULTS, seed, at // clients, at % clients)
        return tf.stack([tf.cast(part, tf.float32) for part in fault])

    found = tf.function(
        lambda: tf.map_fn(
            one, tf.range(rounds * clients, dtype=tf.int64), fn_output_signature=tf.float32
        ),
        autograph=False,
    )()
    return found.numpy().reshape(rounds, clients, 4).transpose(2, 0, 1)


def test_faults_come_at_their_rates_from_the_seed_and_the_corrupt_stay_the_same():
    drops, straggles, work_fraction, update_scale = fates(20, 100)
    assert drops.mean() == pytest.approx(0.3, abs=0.03)
    assert straggles[drops == 0].mean() == pytest.approx(0.4, abs=0.04)
    assert (work_fraction[drops == 1] == 0).all() and (
        work_fraction[drops + straggles == 0] == 1
    ).all()
    assert work_fraction[straggles == 1].mean() == pytest.approx(0.5, abs=0.04)
    assert (drops[0] != drops[1]).any() and (update_scale == update_scale[0]).all()
    assert set(update_scale[0]) == {1, -4} and abs((update_scale[0] < 0).sum() - 25) <= 2
    assert (fates(1, 100, seed=1)[3] != update_scale[0]).any()


def test_a_round_with_every_fault_agrees_with_numpy():
    training = RoundConfig(
        LocalOptions(learning_rate=RATE, batch_size=1),
        0,
        faults=FAULTS,
        aggregation=Aggregation(AggregationOptions(update_clip=CLIP)),
    )
    process = Process(AveragingRound(Network(models.tiny())), training)
    # A client's rows are all alike, so that their order does not matter.
    data = [[np.repeat(part, 4, axis=0) for part in models.rows(1, at)] for at in range(12)]
    drops, straggles, work_fraction, update_scale = fates(1, 12)[:, 0]
    broken = np.flatnonzero(drops == 0)[0]
    data[broken][0][:] = np.inf
    output = process.next(
        process.initialize(), [process.client(d, id=at) for at, d in enumerate(data)]
    )

    start, updates, lengths = models.tiny().get_weights(), [], []
    for at in set(np.flatnonzero(drops == 0)) - {broken}:
        x, y = data[at]
        end = methods.descend(
            lambda w, x=x, y=y: models.cross_entropy(y, models.logits(w, x)),
            start,
            int(np.ceil(4 * work_fraction[at])),
            RATE,
        )
        update = models.combine((update_scale[at], end), (-update_scale[at], start))
        lengths.append(np.sqrt(sum((part**2).sum() for part in update)))
        updates.append((min(1, CLIP / lengths[-1]), update))
    assert min(lengths) < CLIP < max(lengths) and drops.any() and straggles.any()
    expected = models.combine((1, start), *((share / len(updates), one) for share, one in updates))
    models.assert_close(output.state.model.trainable, expected)
    size, found = 4 * models.tiny().count_params(), output.metrics
    assert (found["dropped_clients"], found["stragglers"]) == (drops.sum(), straggles.sum())
    assert (found["rejected_updates"], found["examples"]) == (1, 4 * len(updates))
    assert (found["bytes_down"], found["bytes_up"]) == (12 * size, (12 - drops.sum()) * size)
    assert np.isfinite(found["loss"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fedopt", {}),
        ("scaffold", {}),
        ("fedmix", {"experts": 2}),
        ("pfedmoe", {"architectures": "mlp-5", "shared_weight": 0.5}),
    ],
)
def test_an_update_with_nan_is_as_if_its_client_had_not_come(name, options):
    method = methods.build(name, **options)
    x, y = methods.DATA[1]

    def run(state, good, states):
        usual = methods.cohort(method, [*good, 1], states)
        clients = [*usual.clients[:-1], lambda: method.process.client((x * np.nan, y), id=1)]
        with methods.serving(method):
            return method.run_round(state, usual._replace(clients=clients))

    states = {}
    state, metrics = run(method.initialize(), [0], states)
    alone, expected = methods.run_round(method, method.initialize(), [0])
    models.assert_same(state, alone)
    assert (metrics["rejected_updates"], metrics["loss"]) == (1, expected["loss"])
    if states:
        models.assert_same(states[1], method.new_client_state(1))

    after, metrics = run(state, [], states)  # now every client fails
    models.assert_same(after[1:], state[1:])
    assert all(np.isfinite(value) for value in tree.flatten(metrics))
