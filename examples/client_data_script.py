"""TFF's own FedAvg on a fedweave dataset, and a TFF `ClientData` as a fedweave dataset.

python examples/client_data_script.py DATA NEW_DATA
"""

import sys

from pipelines.client_data import as_client_data, from_client_data  # first: it quiets TensorFlow
import numpy as np
import tensorflow_federated as tff
import tf_keras as keras  # TFF's own `from_keras_model` takes only Keras 2

import pipelines
import tff_algos

tff_algos.use_local_runtime()  # optional: without it, TFF's own runtime runs the rounds
data, new_data = sys.argv[1:]
clients = as_client_data(data)
batches = [clients.create_tf_dataset_for_client(name).batch(16) for name in clients.client_ids]
shape, classes = clients.element_type_structure["x"].shape, pipelines.inspect(data)["classes"]


def model_fn():
    layers = [keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(len(classes))]
    return tff.learning.models.from_keras_model(
        keras.Sequential(layers),
        input_spec=batches[0].element_spec,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )


sgd = tff.learning.optimizers.build_sgdm(0.2)
process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)
state = process.initialize()
for _ in range(10):
    state, metrics = process.next(state, batches)
print("accuracy", np.round(metrics["client_work"]["train"]["accuracy"], 3))

# The other way: any ClientData, such as one of tff.simulation.datasets, keeps its clients.
from_client_data(tff.simulation.datasets.emnist.get_synthetic(), new_data)
print("examples", pipelines.inspect(new_data)["examples"])
