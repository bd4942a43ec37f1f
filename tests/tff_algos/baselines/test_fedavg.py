import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from support import models
from tff_algos import LocalOptions, build_fedavg


def one_round(process, data, state=None):
    cohort = [process.client(rows, id=at) for at, rows in enumerate(data)]
    return process.next(state or process.initialize(), cohort)


@pytest.mark.parametrize("adjusts", [False, True])
def test_a_round_agrees_with_numpy(adjusts):
    data = [models.rows(7, 0), models.rows(3, 1)]
    process = build_fedavg(
        models.tiny, local=LocalOptions(learning_rate=0.3, local_epochs=2, logit_adjustment=adjusts)
    )
    output = one_round(process, data)

    def trained(x, y):
        offset = np.log((np.bincount(y, minlength=3) + 1) / (len(y) + 3)) * adjusts
        weights = models.tiny().get_weights()
        for _ in range(2):
            slopes = models.gradient(
                lambda w: models.cross_entropy(y, models.logits(w, x) + offset), weights
            )
            weights = [w - 0.3 * slope for w, slope in zip(weights, slopes, strict=True)]
        return weights

    expected = [0.7 * a + 0.3 * b for a, b in zip(*(trained(*rows) for rows in data), strict=True)]
    models.assert_close(output.state.model.trainable, expected)
    assert (
        output.metrics["bytes_up"]
        == output.metrics["bytes_down"]
        == 2 * 4 * models.tiny().count_params()
    )


def test_it_is_a_learning_process_that_takes_tf_data():
    process, (x, y) = build_fedavg(models.tiny), models.rows(9, 0)
    assert isinstance(process, tff.learning.templates.LearningProcess)
    expected = one_round(process, [(x, y)]).state
    slices = tf.data.Dataset.from_tensor_slices
    for dataset in (slices((x, y)), slices({"x": x, "y": y[:, None]}).batch(4)):
        models.assert_same(one_round(process, [dataset]).state, expected)
    moved = process.set_model_weights(process.initialize(), process.get_model_weights(expected))
    models.assert_same(moved.model, expected.model)


def test_a_round_of_empty_clients_changes_nothing_even_under_server_momentum():
    process = build_fedavg(
        models.tiny, server_optimizer=tff.learning.optimizers.build_sgdm(1.0, 0.9)
    )
    before = one_round(process, [models.rows(5, 0)]).state
    after = one_round(process, [models.rows(0, 0)] * 2, before)
    models.assert_same((after.state.model, after.state.optimizer), (before.model, before.optimizer))
    assert (after.metrics["empty_clients"], after.metrics["loss"]) == (2, 0)


def test_statistics_are_averaged_plainly_and_frozen_weights_stay_home():
    def model_fn():
        model = models.tiny(extra=[keras.layers.BatchNormalization(momentum=0.5)])
        model.layers[0].trainable = False
        return model

    process = build_fedavg(model_fn, server_optimizer=tff.learning.optimizers.build_sgdm(10.0))
    data = [models.rows(6, 0), models.rows(1, 1)]
    output = one_round(process, data)
    features = [models.hidden(process.initial_model.frozen, x) for x, _ in data]
    mean = np.average([0.5 * rows.mean(0) for rows in features], 0, [6, 1])
    variance = np.average([0.5 + 0.5 * rows.var(0) for rows in features], 0, [6, 1])
    models.assert_close(output.state.model.statistics, (mean, variance))
    models.assert_same(output.state.model.frozen, process.initial_model.frozen)
    assert output.metrics["bytes_up"] == 2 * 4 * (4 * 5 + 5 * 3 + 3)


def test_dropout_derives_from_seed_round_and_client():
    process = build_fedavg(lambda: models.tiny(extra=[keras.layers.Dropout(0.5)]))
    graphs = process.next.to_building_block().proto.SerializeToString()
    assert b"StatelessRandomUniform" in graphs
    assert b"\x12\x0dRandomUniform" not in graphs
    state, rows = process.initialize(), models.rows(1, 0)

    def trained(round, id):
        after = process.next(state._replace(round=np.int32(round)), [process.client(rows, id=id)])
        return after.state.model.trainable[2].tobytes()

    assert trained(0, 0) == trained(0, 0)
    assert len({trained(0, id) for id in range(4)}) > 1 < len({trained(n, 0) for n in range(4)})


def test_a_task_and_a_loss_of_ones_own_give_numpys_step():
    def quartic(y, prediction):
        return (y - prediction) ** 4

    x = models.rows(9, 0)[0]
    y, start = x[:, : models.CLASSES] / 2, models.tiny().get_weights()
    local = LocalOptions(learning_rate=0.01)
    process = build_fedavg(models.tiny, local=local, task="regression", loss=quartic)
    state = process.next(process.initialize(), [process.client((x, y), id=0)]).state
    slopes = models.gradient(lambda weights: quartic(y, models.logits(weights, x)).mean(), start)
    models.assert_close(state.model.trainable, models.combine((1, start), (-0.01, slopes)))
