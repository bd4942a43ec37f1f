import numpy as np
import pytest
import tensorflow_federated as tff
from hypothesis import given
from hypothesis import strategies as st

from tff_algos import ExpertUpdates, TopKMeanFactory

M, K = 6, 2
WEIGHT = tff.TensorType(np.float32)
VALUE = tff.to_type(
    ExpertUpdates(tff.TensorType(np.int32, [K]), {"w": tff.TensorType(np.float32, [K, 3])})
)
PROCESSES = [
    TopKMeanFactory(M).create(VALUE, WEIGHT),
    TopKMeanFactory(M, tff.aggregators.SumFactory()).create(VALUE, WEIGHT),
]
clients = st.tuples(
    st.lists(st.integers(-1, M - 1), min_size=K, max_size=K, unique=True), st.integers(0, 3)
)


@pytest.mark.parametrize("process", PROCESSES, ids=["sparse", "dense"])
@given(st.lists(clients, max_size=7))
def test_each_expert_is_averaged_over_its_holders(process, cohort):
    values = np.random.default_rng(0).normal(size=(len(cohort), K, 3)).astype(np.float32)
    updates = [
        ExpertUpdates(np.int32(keys), {"w": rows})
        for (keys, _), rows in zip(cohort, values, strict=True)
    ]
    result = process.next(process.initialize(), updates, [float(w) for _, w in cohort]).result

    expected = {}
    for expert in range(M):
        held = [
            (values[at, keys.index(expert)], w)
            for at, (keys, w) in enumerate(cohort)
            if expert in keys and w
        ]
        if held:
            expected[expert] = sum(value * w for value, w in held) / sum(w for _, w in held)
    assert result.keys.tolist() == list(expected)
    np.testing.assert_allclose(
        result.values["w"], np.reshape(list(expected.values()), (-1, 3)), atol=1e-5
    )


def test_an_inner_factory_sees_each_clients_whole_contribution():
    clipping = tff.aggregators.clipping_factory(1.0, tff.aggregators.SumFactory())
    process = TopKMeanFactory(M, clipping).create(VALUE, WEIGHT)
    update = ExpertUpdates(np.int32([4, 1]), {"w": np.float32([[3, 0, 0], [0, 4, 0]])})
    result = process.next(process.initialize(), [update], [1.0]).result
    np.testing.assert_allclose(result.values["w"], [[0, 0.8, 0], [0.6, 0, 0]], atol=1e-6)


def test_other_values_are_refused():
    with pytest.raises(TypeError, match="must be ExpertUpdates"):
        TopKMeanFactory(M).create(WEIGHT, WEIGHT)
