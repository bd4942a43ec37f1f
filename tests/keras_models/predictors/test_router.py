import numpy as np
from scipy.special import softmax

from keras_models.experts import routing
from keras_models.experts.routing import Routing, build_router
from support import models


def test_two_levels_choose_a_group_and_then_within_it_for_a_client_a_row_and_a_device(random):
    router = build_router(4, Routing(experts=12, top_k=2, mix=False, gate_width=6, groups=3))
    weights, x = router.initial_weights, np.float32(3 * random.normal(size=(40, 4)))
    groups = softmax(models.logits(weights[:4], x), axis=1)
    within = softmax(np.einsum("rw,gwe->rge", x, weights[4]), axis=2)
    logits = router.logits(weights, x)

    group = groups.sum(0).argmax()
    best = np.argsort(-within[:, group].sum(0))[:2]
    experts, scores = router.select(logits)
    assert list(experts) == list(4 * group + best)
    models.assert_close(scores, groups[:, group].mean() * within[:, group, best].mean(0))

    own = groups.argmax(1)
    each = 4 * own[:, None] + np.argsort(-within[range(40), own], axis=1)[:, :2]
    models.assert_same(router.for_each_row(logits), each)

    shares = softmax(routing.dense_layers(router.cut(weights, experts.numpy()), x), axis=1)
    models.assert_close(shares, softmax(np.log(within[:, group, best]), axis=1))
