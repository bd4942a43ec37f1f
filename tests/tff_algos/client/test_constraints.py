import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_algos
from keras_models.core.network import Network
from support import keras_styles, models
from tff_algos.client.context import RoundConfig
from tff_algos.core.examples import make_client
from tff_algos.methods.lss import superior_soup

DATA = [models.rows(7, 0), models.rows(12, 1)]
LOCAL = tff_algos.LocalOptions(learning_rate=0.5, local_epochs=1)


def assert_unit_columns(kernels):
    for kernel in kernels:
        models.assert_close(np.linalg.norm(kernel, axis=-2), np.float32(1))


def test_a_constraint_survives_averaging_and_the_servers_momentum():
    momentum = tff.learning.optimizers.build_sgdm(2.0, 0.9)
    process = tff_algos.build_fedavg(
        keras_styles.unit_columns, local=LOCAL, server_optimizer=momentum
    )
    cohort = [process.client(rows, id=name) for name, rows in zip("ab", DATA, strict=True)]
    assert_unit_columns(process.next(process.initialize(), cohort).state.model.trainable[::2])


def test_a_member_of_an_lss_pool_keeps_its_constraints():
    network = Network(keras_styles.unit_columns())
    start = network.get_weights()

    @tf.function(autograph=False)
    def mean_of_start_and_one_member(start, client):
        context = RoundConfig(LOCAL, 0).client_context(client, 0, network.task)
        return superior_soup(network, start, context, tff_algos.LssOptions(pool_size=1)).weights

    mean = mean_of_start_and_one_member(start, make_client(DATA[0], 0, network))
    assert_unit_columns(models.combine((2, mean.trainable), (-1, start.trainable))[::2])
