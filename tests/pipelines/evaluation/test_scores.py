import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from pipelines.evaluation import scores
from support import models
from tff_algos.analytics.evaluation import build_evaluation


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("classes", [2, 4])
def test_federated_scores_agree_with_scikit_learn(classes, random):
    network = Network(ModelSpec("mlp", (3,), classes).build())
    parameters = Parameters(network.get_weights(), {"label_mix": np.ones(classes, np.float32)})
    x = np.float32(random.integers(-2, 3, size=(90, 3)))  # with ties
    y = np.int32(random.integers(min(classes, 3), size=90))
    evaluate = build_evaluation(SingleModel(network, adapt=False), zero_shot=True)
    tallies, confusion = evaluate(parameters, [(x[:60], y[:60]), (x[60:], y[60:])])

    probabilities = softmax(models.logits(parameters.model.trainable, x.astype(float)), axis=1)
    guesses, names = probabilities.argmax(1), "abcd"[:classes]
    found = scores.of_tally(scores.pool(tallies), names, commonest=1)
    np.testing.assert_array_equal(
        confusion, metrics.confusion_matrix(y, guesses, labels=range(classes))
    )
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, guesses))
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, guesses))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(y, guesses, average="macro"))
    assert found["majority_accuracy"] == np.mean(y == 1)
    assert found["recall_by_class"]["b"] == pytest.approx(np.mean(guesses[y == 1] == 1))
    if classes == 2:
        assert found["auc"] == pytest.approx(
            metrics.roc_auc_score(y, probabilities[:, 1]), abs=1e-3
        )
    else:
        assert "auc" not in found and found["recall_by_class"]["d"] is None

    unweighted = scores.mean([scores.of_tally(tally, names, 1) for tally in tallies])
    right = guesses == y
    assert unweighted["accuracy"] == pytest.approx((right[:60].mean() + right[60:].mean()) / 2)
