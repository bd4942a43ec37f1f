import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from support import models
from tff_algos import LocalOptions, runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.top_k import ExpertUpdates
from tff_algos.client.context import RoundConfig
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.process import RoundProcess
from tff_algos.rounds.round import Blocks, ClientOutput, Round, SelectingRound
from tff_algos.rounds.uploads import Mean, MeanByKey, PerClient, Sum


def config(**options):
    return RoundConfig(
        LocalOptions(), 0, aggregation=Aggregation(AggregationOptions(**options), 3, 9)
    )


class Centres(Round):
    """Each client uploads its mean row in three ways, and counts its visits."""

    network = Network(models.tiny())
    client_state_spec = {"visits": tf.TensorSpec([], tf.int32)}  # noqa: RUF012

    def __init__(self, **uploads):
        self._uploads = uploads or {"mean": Mean(), "sum": Sum(), "each": PerClient()}

    def initial_model(self):
        return np.zeros(models.WIDTH, np.float32)

    def client_step(self, received, client_state, context):
        centre = tf.reduce_sum(context.client["x"], 0) / tf.maximum(context.examples, 1) - received
        state = {"visits": client_state["visits"] + 1}
        return ClientOutput(dict.fromkeys(self._uploads, centre), 2.0, 1, state)

    def uploads(self):
        return self._uploads

    def server_step(self, state, totals):
        return state._replace(model=state.model + totals["mean"])

    def metrics(self, totals):
        return totals


def run(process, data):
    cohort = [process.client(rows, id=number) for number, rows in enumerate(data)]
    states = [[{"visits": np.int32(n)} for n in range(len(data))]] * process.keeps_client_state
    return process.next(process.initialize(), cohort, *states)


@pytest.mark.parametrize("sizes", [[2, 5, 3, 0], [2, 5, 3, 0] * 16], ids=["alone", "in blocks"])
def test_each_upload_reaches_the_server_as_it_is_declared(sizes):
    data = [models.rows(size, seed) for seed, size in enumerate(sizes)]
    data[2][0][0, 0] = np.nan
    process = RoundProcess(Centres(), config())
    state, client_states, metrics = run(process, data)

    good = [x for number, (x, _) in enumerate(data) if len(x) and number != 2]
    centres = np.array([x.mean(axis=0) for x in good])
    models.assert_close(state.model, np.concatenate(good).mean(axis=0))
    models.assert_close(metrics["sum"], centres.sum(axis=0))
    models.assert_close(np.sort(metrics["each"], axis=0), np.sort(centres, axis=0))
    assert [state["visits"] - n for n, state in enumerate(client_states)][:4] == [1, 1, 0, 1]
    assert (state.round, metrics["loss"], metrics["rejected_updates"]) == (1, 2, 1)
    assert (metrics["examples"], metrics["empty_clients"]) == (sum(sizes) - 3, sizes.count(0))
    assert (metrics["bytes_down"], metrics["bytes_up"]) == (16 * len(sizes), 48 * len(sizes))
    assert process.next.block_form.build.cache_info().currsize == (len(sizes) > 4)


def test_a_step_whose_shapes_depend_on_the_rows_runs_one_client_at_a_time(caplog):
    class Ragged(Centres):
        def client_step(self, received, client_state, context):
            of_class = context.client["x"][tf.equal(context.client["y"], 0)]
            return ClientOutput({"mean": tf.reduce_sum(of_class, 0)}, 0.0, 1, client_state)

    data = [models.rows(6, seed) for seed in range(64)]
    process = RoundProcess(Ragged(mean=Mean()), config())
    expected = np.mean([x[y == 0].sum(axis=0) for x, y in data], axis=0)
    models.assert_close(run(process, data).state.model, expected)
    assert process.next.block_form.build() is None and not caplog.records


@pytest.mark.parametrize(
    ("upload", "options", "reason"),
    [
        (PerClient(), {"secure_sum": True}, "is seen for each client"),
        (Sum(), {"aggregation": "median"}, "is a plain sum"),
        (Mean(), {"noise_multiplier": 1, "update_clip": 1}, "outside the one noisy mean"),
    ],
)
def test_options_whose_promise_an_upload_would_break_are_refused(upload, options, reason):
    with pytest.raises(InputError, match=f"its upload 'other' .*{reason}"):
        RoundProcess(Centres(mean=Mean(), other=upload), config(**options))


@pytest.mark.parametrize(
    "options",
    [{"secure_sum": True}, {"aggregation": "median"}, {"noise_multiplier": 1, "update_clip": 1}],
)
def test_a_means_factory_cannot_replace_the_protection_that_a_run_asks_for(options):
    with pytest.raises(InputError, match="its upload 'mean' has a factory"):
        RoundProcess(Centres(mean=Mean(factory=tff.aggregators.MeanFactory())), config(**options))


def test_a_large_cohort_gives_the_mean_of_doubles_and_of_empty_tensors():
    class Doubles(Centres):
        def client_step(self, received, client_state, context):
            centre = tf.reduce_mean(context.client["x"], 0)
            uploads = {"mean": centre, "other": (tf.cast(centre, tf.float64), centre[:0])}
            return ClientOutput(uploads, 0.0, 1, client_state)

    data = [models.rows(2, seed) for seed in range(64)]
    process = RoundProcess(Doubles(mean=Mean(), other=Mean()), config())
    models.assert_close(
        run(process, data).metrics["other"][0], np.mean([x for x, _ in data], (0, 1))
    )
    assert process.next.block_form.build()


def test_each_client_of_a_large_cohort_runs_its_own_variant():
    class Parity(Centres):
        variants = 2

        def variant_of(self, client, client_state):
            return client_state["visits"] % 2

        def client_step(self, received, client_state, context):
            return ClientOutput({"mean": received + context.variant}, 0.0, 1, client_state)

    data = [models.rows(2, seed) for seed in range(64)]
    assert set(run(RoundProcess(Parity(mean=Mean()), config()), data).state.model) == {0.5}


def test_a_round_that_returns_more_than_it_declares_is_refused():
    class Leaky(Centres):
        def uploads(self):
            return {"mean": Mean()}

    with pytest.raises(InputError, match=r"returns the uploads \['each', 'mean', 'sum'\]"):
        RoundProcess(Leaky(), config())


class ByFirstLabel(SelectingRound):
    """A client takes the rows of its first two labels, and proposes to double them."""

    network, offered_rows, chosen_rows = Network(models.tiny()), 3, 2

    def initial_model(self):
        return np.float32([[1, 1], [2, 2], [3, 3]])

    def send(self, state):
        return ()

    def offer(self, state):
        return state.model

    def choose(self, sent, client):
        return client["y"][:2]

    def client_step(self, received, _, context):
        trained = context.train(lambda groups, *_: (groups["w"] ** 2, ()), {"w": tf.ones([])}, ())
        update = ExpertUpdates(received.keys[:1], received.rows[:1])
        return ClientOutput({"rows": update}, trained.loss, trained.steps)

    def uploads(self):
        return {"rows": MeanByKey(keys=3, per_client=1)}

    def server_step(self, state, totals):
        keys, rows = totals["rows"]
        return state._replace(model=tf.tensor_scatter_nd_add(state.model, keys[:, None], rows))

    def blocks(self):
        return Blocks(padded=True)


@pytest.mark.parametrize(
    ("copies", "options", "down", "up"),
    [(1, {}, 8 + 16, 16), (8, {}, 8 + 16, 16), (1, {"secure_sum": True}, 48, 48)],
    ids=["alone", "in blocks", "hidden"],
)
def test_a_client_downloads_its_choice_unless_the_server_may_not_know_it(copies, options, down, up):
    labels = [np.int32([0, 0, 1]), np.int32([2, 1])] * copies
    data = [(np.zeros((len(y), models.WIDTH), np.float32), y) for y in labels]
    with runtime.using(runtime.LocalRuntime(1)):
        state, metrics = run(RoundProcess(ByFirstLabel(), config(**options)), data)
    models.assert_close(state.model, np.float32([[2, 2], [2, 2], [6, 6]]))
    assert (metrics["bytes_down"], metrics["bytes_up"]) == (copies * down, copies * up)
