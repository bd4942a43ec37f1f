import numpy as np
import tensorflow_federated as tff

from support import models
from tff_algos.aggregators.mean import PlainMeanFactory


def test_it_is_the_weighted_mean_and_zero_without_any_weight(random):
    process = PlainMeanFactory().create(tff.TensorType(np.float32, [4]), tff.TensorType(np.float32))
    values, weights = np.float32(random.normal(size=(5, 4))), [3.0, 0.0, 1.0, 8.0, 2.0]
    kept = values.copy()

    def mean(weights):
        return process.next(process.initialize(), [*values[: len(weights)]], weights).result

    models.assert_close(mean(weights), np.average(values, 0, weights))
    models.assert_same((mean([0.0, 0.0]), mean([])), (np.zeros(4), np.zeros(4)))
    models.assert_same(values, kept)  # the runtime adds in place, but never in its arguments
