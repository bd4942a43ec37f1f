import numpy as np
import pytest
import tree

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.experts.routing import Routing
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.routed import RoutedExperts
from support import models
from tff_algos.analytics import evaluation


def network(name):
    return Network(ModelSpec(name, (4,), models.CLASSES).build())


@pytest.mark.parametrize(
    ("how", "others", "adapt"),
    [
        (Routing(4, 2, mix=True, expert_layers=1), [], True),
        (Routing(6, 2, mix=False, groups=2), ["mlp-2"], False),
        (Routing(6, 2, mix=False, budgets=("1000000",)), ["mlp-2", "mlp-3"], False),
    ],
    ids=["adapted_on_a_trunk", "mixed_in_groups", "with_budgets"],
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
    fixed |= {"adaptation": predictor.unfitted} if adapt else {"budget": np.int64(10**6)}
    parameters = routed.parameter_spec._make((model, fixed))
    clients = [models.rows(2, seed) for seed in range(12)]

    arguments = [parameters, clients]
    if how.budgets:  # half of the clients can afford only the small experts
        arguments.append([{"budget": np.int64(b)} for b in [routed.least_budget, 10**6] * 6])

    def evaluate(remote):
        counts, with_state = np.ones(models.CLASSES), bool(how.budgets)
        return evaluation.build_evaluation(predictor, counts, with_state=with_state, remote=remote)

    whole, dispatched = evaluate(remote=False)(*arguments), evaluate(remote=True)
    rows_by_expert = np.array([client["rows_by_expert"] for client in whole["scores"]])
    assert len(set(rows_by_expert.argmax(axis=1))) > 1
    if how.budgets:
        is_large = routed.needs > routed.least_budget
        assert rows_by_expert[1::2, is_large].any() and not rows_by_expert[::2, is_large].any()
    assert "federated_select" in str(dispatched.to_building_block())
    for sent, expected in zip(dispatched(*arguments)["scores"], whole["scores"], strict=True):
        models.assert_same({name: sent[name] for name in expected}, expected)
