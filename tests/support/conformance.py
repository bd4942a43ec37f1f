"""Computations that every runtime must agree on. As a script, it runs them on TFF's own."""

import collections
import os
import pickle
import signal
import sys
from pathlib import Path

import tff_algos  # noqa: F401  (TFF can be imported only after it)

# isort: split
import keras
import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff
import tf_keras

from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from support import handles, models, processes
from tff_algos import (
    DdomeOptions,
    LocalOptions,
    TakflOptions,
    build_ddome,
    build_fedavg,
    build_lss,
    build_pfedmoe,
    build_takfl,
    runtime,
)
from tff_algos.analytics.evaluation import build_evaluation
from tff_algos.server.pretraining import pretrain

CASES = {}
FLOATS = tff.FederatedType(np.float32, tff.CLIENTS)
AT_SERVER = tff.FederatedType(np.float32, tff.SERVER)
VALUES = [1.5, -2.0, 4.0, 0.25, 8.0]
add = tff.tensorflow.computation(lambda a, b: a + b)


def case(function):
    CASES[function.__name__] = function
    return function


@case
def handles_with_a_missing_client():
    with runtime.serving(handles.Store({1}), None), runtime.missing_clients() as missing:
        found = runtime.stream(
            lambda at, value: (at, value, runtime.in_client_work()),
            handles.centre,
            handles.handles(4),
        )
    return [b"missing" if one is None else one for one in found], sorted(missing)


def cohort_rows():
    return [models.rows(count, seed) for seed, count in enumerate([9, 1, 0, 14])]


def two_rounds(process, cohort):
    first = process.next(process.initialize(), cohort)
    second = process.next(first.state, cohort[:2])
    return process.get_model_weights(second.state), first.metrics, second.metrics


@case
def broadcast_map_and_zip():
    @tff.federated_computation(AT_SERVER, FLOATS)
    def shift(offset, values):
        shifted = tff.federated_map(add, (tff.federated_broadcast(offset), values))
        return tff.federated_zip({"new": shifted, "old": values}), tff.federated_map(
            add, (offset, offset)
        )

    return shift(10.0, VALUES)


@case
def sums_means_and_extremes():
    @tff.federated_computation(FLOATS, FLOATS)
    def reduce(values, weights):
        pair = tff.federated_zip((values, weights))
        means = tff.federated_mean(values), tff.federated_mean(pair, weights)
        return tff.federated_sum(pair), *means, tff.federated_min(values), tff.federated_max(values)

    return reduce(VALUES, [1.0, 2.0, 3.0, 0.0, 1.0])


@case
def sum_over_no_clients():
    return tff.federated_computation(tff.federated_sum, FLOATS)([])


@case
def value_and_eval():
    three = tff.tensorflow.computation(lambda: tf.constant(3))

    @tff.federated_computation(FLOATS)
    def count(_):
        return (
            tff.federated_sum(tff.federated_value(1, tff.CLIENTS)),
            tff.federated_eval(three, tff.CLIENTS),
            tff.federated_eval(three, tff.SERVER),
            tff.federated_value("text", tff.SERVER),
        )

    return count(VALUES)


@case
def aggregate():
    accumulate = tff.tensorflow.computation(
        lambda total, value: (total[0] + value**2, total[1] + 1)
    )
    merge = tff.tensorflow.computation(lambda a, b: (a[0] + b[0], a[1] + b[1]))
    report = tff.tensorflow.computation(lambda total, count: tf.sqrt(total / count))
    return tff.federated_computation(
        lambda values: tff.federated_aggregate(values, (0.0, 0.0), accumulate, merge, report),
        FLOATS,
    )(VALUES)


@case
def a_second_pass_over_the_clients():
    double = tff.tensorflow.computation(lambda value: 2 * value)

    @tff.federated_computation(FLOATS)
    def shifted(values):
        doubled = tff.federated_map(double, values)
        mean = tff.federated_broadcast(tff.federated_mean(doubled))
        moved = tff.federated_map(add, (doubled, mean))
        return (
            moved,
            tff.federated_max(moved),
            tff.federated_sum(tff.federated_map(add, (values, mean))),
        )

    return shifted(VALUES)


@case
def select():
    table = tff.FederatedType(tff.TensorType(np.float32, [5]), tff.SERVER)
    keys = tff.FederatedType(tff.TensorType(np.int32, [2]), tff.CLIENTS)
    total = tff.tensorflow.computation(lambda rows: rows.reduce(0.0, lambda a, b: 10 * a + b))

    @tff.federated_computation(table, keys)
    def fetch(table, keys):
        pick = tff.tensorflow.computation(lambda rows, key: rows[key])
        rows = tff.federated_select(keys, tff.federated_value(4, tff.SERVER), table, pick)
        return tff.federated_map(total, rows)

    return fetch(np.float32(VALUES), [np.int32([4, 0]), np.int32([1, 1])])


@case
def sequences():
    square = tff.tensorflow.computation(lambda value: value**2, np.int64)
    shifted = tff.tensorflow.computation(
        lambda rows: rows.map(lambda v: v + 1), tff.SequenceType(np.int64)
    )

    plus = tff.tensorflow.computation(lambda a, b: a + b, np.int64, np.int64)

    @tff.federated_computation(tff.SequenceType(np.int64))
    def fold(rows):
        return tff.sequence_reduce(tff.sequence_map(square, rows), np.int64(1), plus), shifted(rows)

    results = fold(tf.data.Dataset.range(5)), fold([np.int64(2), np.int64(3), np.int64(7)])
    return [(total, list(rows.as_numpy_iterator())) for total, rows in results]


@case
def variables_and_tables_start_afresh_for_each_client():
    @tff.tensorflow.computation(np.float32)
    def count_up(value):
        total = tf.Variable(1.0)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5.0]), 0.0)
        return total.assign_add(value) + table.lookup(tf.constant("a"))

    return tff.federated_computation(lambda values: tff.federated_map(count_up, values), FLOATS)(
        VALUES
    )


@case
def tffs_weighted_fed_avg():
    cohort = [tf.data.Dataset.from_tensor_slices(rows).batch(4) for rows in cohort_rows()]
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            models.tiny(keras=tf_keras), loss, cohort[0].element_spec
        ),
        tff.learning.optimizers.build_sgdm(0.1, momentum=0.9),
    )
    return two_rounds(process, cohort)


@case
def fedavg():
    process = build_fedavg(
        lambda: models.tiny(extra=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]),
        local=LocalOptions(batch_size=4, momentum=0.9, logit_adjustment=True),
    )
    return two_rounds(
        process, [process.client(rows, id=at) for at, rows in enumerate(cohort_rows())]
    )


def _ddome(**settings):
    options, local = DdomeOptions(experts=4), LocalOptions(batch_size=4)
    process = build_ddome(
        models.tiny, models.tiny(), models.rows(30, 9)[0], options=options, local=local, **settings
    )
    anchors = [None, 3, None, None]
    return two_rounds(
        process,
        [process.client(r, id=at, anchor=anchors[at]) for at, r in enumerate(cohort_rows())],
    )


@case
def ddome():
    return _ddome()


@case
def ddome_with_an_inner_sum():
    return _ddome(sum_factory=tff.aggregators.clipping_factory(0.5, tff.aggregators.SumFactory()))


@case
def lss():
    process = build_lss(models.tiny, local=LocalOptions(batch_size=4))
    return two_rounds(
        process, [process.client(rows, id=at) for at, rows in enumerate(cohort_rows())]
    )


@case
def pfedmoe():
    process = build_pfedmoe(models.tiny, [lambda: models.tiny(hidden=2), models.tiny])
    cohort = [process.client(rows, id=at) for at, rows in enumerate(cohort_rows())]
    states = [process.new_client_state(at % 2) for at in range(len(cohort))]
    return process.next(process.initialize(), cohort, states)


@case
def takfl():
    model_fns = {"small": lambda: models.tiny(hidden=2), "large": models.tiny}
    options = TakflOptions(distill_batch_size=8, rule="ties")
    process = build_takfl(model_fns, models.rows(20, 7)[0], models.rows(20, 8), options=options)
    clients = [process.client(rows, id=at) for at, rows in enumerate(cohort_rows())]
    return process.next(process.initialize(), {"small": clients[:2], "large": clients})


@case
def pretraining_and_streamed_evaluation():
    network = build_fedavg(models.tiny).network
    *_, weights = pretrain(network, *models.rows(40, 0), steps=6, seed=0)
    evaluate = build_evaluation(SingleModel(network, adapt=True), np.ones(3))
    parameters = Parameters(weights, collections.OrderedDict(label_mix=np.float32([0.5, 0.3, 0.2])))
    loaders = [lambda rows=rows: rows for rows in cohort_rows()]
    return runtime.stream(
        lambda at, own: (at, own["model"]["accuracy"]), evaluate, parameters, loaders
    )


if __name__ == "__main__":
    reference = runtime.ReferenceRuntime()
    with runtime.using(reference):
        results = {name: function() for name, function in CASES.items()}
        results["listeners"] = processes.listeners()
        reference.worker.terminate()
        reference.worker.wait()
        try:
            aggregate()
        except RuntimeError as error:
            results["dead worker"] = str(error)
    with runtime.installed(runtime.ReferenceRuntime()):
        aggregate()
    results["orphans"] = [child.pid for child in psutil.Process().children(recursive=True)]
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))
    os.kill(os.getpid(), signal.SIGKILL)  # with no chance to end that worker
