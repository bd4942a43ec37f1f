import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.predictor_registry import build_predictor
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from pipelines.evaluation import scores
from support import models
from tff_algos.analytics.evaluation import build_evaluation, build_pooled_evaluation


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("classes", [2, 4])
def test_federated_scores_agree_with_scikit_learn(classes, random):
    network = Network(ModelSpec("mlp", (3,), classes).build())
    parameters = Parameters(network.get_weights(), {"label_mix": np.ones(classes, np.float32)})
    x = np.float32(random.integers(-2, 3, size=(90, 3)))  # with ties
    y = np.int32(random.integers(min(classes, 3), size=90))
    predictor, counts = SingleModel(network, adapt=False), np.eye(classes)[1]
    clients = [(x[:60], y[:60]), (x[60:], y[60:])]

    probabilities = softmax(models.logits(parameters.model.trainable, x.astype(float)), axis=1)
    guesses, names = probabilities.argmax(1), "abcd"[:classes]
    together = build_pooled_evaluation(predictor, counts)(parameters, clients)
    pooled = scores.pooled(network.task, together, names)
    assert (
        pooled["confusion"] == metrics.confusion_matrix(y, guesses, labels=range(classes)).tolist()
    )
    assert pooled["accuracy"] == pytest.approx(metrics.accuracy_score(y, guesses))
    assert pooled["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, guesses))
    assert pooled["macro_f1"] == pytest.approx(metrics.f1_score(y, guesses, average="macro"))
    assert pooled["trivial"]["accuracy"] == np.mean(y == 1)
    assert pooled["recall_by_class"]["b"] == pytest.approx(np.mean(guesses[y == 1] == 1))
    if classes == 2:
        assert pooled["auc"] == pytest.approx(
            metrics.roc_auc_score(y, probabilities[:, 1]), abs=1e-3
        )
    else:
        assert "auc" not in pooled and pooled["recall_by_class"]["d"] is None

    result = build_evaluation(predictor, counts)(parameters, clients)
    unweighted = scores.by_client(network.task, result, range(2), names)
    right, halves = guesses == y, (slice(60), slice(60, None))
    assert unweighted["accuracy"] == pytest.approx(np.mean([right[half].mean() for half in halves]))
    recalls = [right[half][y[half] == 1].mean() for half in halves]
    assert unweighted["recall_by_class"]["b"] == pytest.approx(np.mean(recalls))


def test_a_model_of_an_unknown_kind_is_refused():
    with pytest.raises(InputError, match="forest"):
        build_predictor({"kind": "forest"})


def test_clients_that_are_missing_or_withhold_their_rows_leave_the_other_scores():
    spec = ModelSpec("linear", (3,), 2, task={"kind": "multilabel"})
    network, rows = Network(spec.build()), (np.eye(3, dtype="f"), np.eye(3, 2, dtype="f"))
    parameters = Parameters(network.get_weights(), {"label_mix": np.ones(2, np.float32)})
    evaluate = build_pooled_evaluation(SingleModel(network, adapt=False), np.ones(2))
    result = evaluate(parameters, [rows])
    (ranked,) = result["ranked"]
    emptied = {who: pairs[:0] for who, pairs in ranked.items()}
    whole, withheld, nobody = (
        scores.pooled(network.task, {**result, "ranked": answers}, "ab")
        for answers in ([ranked, None], [emptied], [None])
    )
    assert withheld["log_loss"] == whole["log_loss"] > 0
    assert whole["auc"] is not None and withheld["auc"] is None
    assert nobody == scores.by_client(network.task, {"scores": [None]}, ["a"], "ab") == {}
