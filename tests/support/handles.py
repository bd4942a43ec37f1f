"""A client store, and a computation of two passes to load its clients."""

import numpy as np
import tensorflow_federated as tff

from tff_algos import runtime


class Store:
    """Client n has the value n."""

    def __init__(self, unavailable=()):
        self.unavailable, self.loaded = unavailable, []

    def load(self, handle):
        assert runtime.in_client_work()
        self.loaded.append(handle.client)
        if handle.client in self.unavailable:
            raise runtime.ClientUnavailable
        return float(handle.client)


def handles(count):
    return [runtime.ClientHandle(client, "rows") for client in range(count)]


@tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
def centre(values):
    """3 · value - the mean. The second pass loads each client again, and uses a carried value."""
    doubled = tff.federated_map(tff.tensorflow.computation(lambda value: 2 * value), values)
    mean = tff.federated_broadcast(tff.federated_mean(values))
    combine = tff.tensorflow.computation(lambda a, b, mean: a + b - mean)
    return tff.federated_map(combine, (values, doubled, mean))
