import numpy as np
import pytest
import tree

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.experts.router import Routing
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.routed import RoutedExperts
from support import models
from tff_algos.analytics import dispatch, evaluation


def network(name):
    return Network(ModelSpec(name, (4,), models.CLASSES).build())


@pytest.mark.parametrize(
    ("how", "others", "adapt"),
    [
        (Routing(4, 2, mix=True, expert_layers=1), [], True),
        (Routing(6, 2, mix=False, groups=2), ["mlp-2"], False),
    ],
    ids=["adapted_on_a_trunk", "mixed_in_groups"],
)
def test_k_experts_give_the_scores_of_the_whole_model(how, others, adapt, random):
    others = [*map(network, others)]
    routed = RoutedExperts(
        network("mlp-5"), network("mlp-6"), how, adapt=adapt, other_networks=others
    )
    predictor = Adapted(routed) if adapt else routed
    model, fixed = tree.map_structure(
        lambda spec: np.float32(random.normal(size=spec.shape)), routed.parameter_spec
    )
    fixed["label_mix"] = np.full(models.CLASSES, 1 / models.CLASSES, np.float32)
    fixed |= {"adaptation": predictor.none} if adapt else {"budget": np.int64(10**6)}
    parameters = routed.parameter_spec._make((model, fixed))
    clients = [models.rows(2, seed) for seed in range(12)]

    counts = np.ones(models.CLASSES)
    whole = evaluation.build_evaluation(predictor, counts, zero_shot=True)(parameters, clients)
    assert len({own["rows_by_expert"].argmax() for own in whole[0]}) > 1
    assert dispatch.can_dispatch(predictor)
    found = dispatch.build_dispatched_evaluation(predictor, counts)(parameters, clients)
    models.assert_same(found, whole)
