import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from keras_models.base.errors import InputError
from keras_models.experts import routing
from keras_models.experts.routing import CommonExpert
from support import methods, models
from tff_algos.methods.ddome import planning
from tff_algos.methods.ddome.options import DdomeRunOptions
from tff_algos.methods.ddome.survey import (
    ClientSummary,
    Moments,
    Survey,
    anchors_by_name,
    cluster_clients,
)


def summaries(random, kinds, spread=1):
    of_label, of_kind = random.normal(size=(6, 20)), random.normal(size=(kinds.max() + 1, 20))
    counts = np.array([20 * random.permutation([1, 1, 0, 0, 0, 0]) for _ in kinds])
    noise = random.normal(scale=0.1, size=(len(kinds), 20))
    embeddings = 10 * counts / 40 @ of_label + spread * of_kind[kinds] + noise
    return dict(enumerate(map(ClientSummary, embeddings, counts)))


@pytest.mark.parametrize("experts", [3, None])
def test_clients_cluster_by_kind_though_their_labels_differ_more(random, experts):
    truth = np.arange(90) % 3
    reports = summaries(random, truth)
    kinds = cluster_clients(reports, experts, 4, seed=0)
    assert sorted(truth[kind.clients].tolist() for kind in kinds) == [[k] * 30 for k in range(3)]
    for kind in kinds:
        assert len(kind.anchors) == 4 and set(kind.anchors) <= set(kind.clients)
        assert sum(reports[number].label_counts for number in kind.anchors).all()


def test_clients_that_differ_only_in_their_labels_are_of_one_kind(random):
    (kind,) = cluster_clients(summaries(random, np.arange(60) % 3, spread=0), None, 4, 0)
    assert len(kind.clients) == 60


def test_federated_sums_standardise_as_the_pooled_rows_do_and_a_summary_holds_two_means():
    setting = methods.build("fedavg").setting
    survey = Survey(DdomeRunOptions(), setting)
    pooled = CommonExpert.fit(survey.embedder, np.concatenate([x for x, _ in methods.DATA]))
    with methods.serving(None):
        common, summary = survey.common, survey.summaries[1]
    models.assert_close(common[1:], pooled[1:])
    x, y = methods.DATA[1]
    features = models.hidden(setting.starts[setting.model].trainable, x)
    embedding = (features - common.mean) / common.scale
    models.assert_close(tuple(summary), (embedding.mean(0), np.bincount(y)))


def test_the_first_gate_is_a_linear_discriminant_with_a_widened_covariance(random):
    mixing, centres = random.normal(size=(4, 4)) + 2 * np.eye(4), 2 * random.normal(size=(3, 4))
    rows = [random.normal(size=(3000, 4)) @ mixing + centre for centre in centres]
    x = np.concatenate(rows)
    common = CommonExpert((), x.mean(0), x.std(0))
    moments = [Moments(len(kind), kind.sum(0), kind.T @ kind) for kind in rows]
    affine = planning.fit_discriminant(moments, common)
    gate = planning.discriminant_as_gate(affine, routing.Gate(4, 8, 3).initial_weights)
    chosen = models.logits(gate, (x - common.mean) / common.scale).argmax(1)
    lda = LinearDiscriminantAnalysis(store_covariance=True).fit(x, np.repeat(range(3), 3000))
    widened = lda.covariance_ + 0.3 * np.cov(lda.means_.T, bias=True)
    expected = cdist(x, lda.means_, "mahalanobis", VI=np.linalg.inv(widened)).argmin(1)
    assert np.mean(chosen == expected) > 0.98


def test_a_very_distinct_kind_does_not_flatten_the_first_gates_other_logits(random):
    rows = [random.normal(size=(500, 3)) + centre for centre in np.diag([4, 4, 200])]
    moments = [Moments(len(kind), kind.sum(0), kind.T @ kind) for kind in rows]
    affine = planning.fit_discriminant(moments, CommonExpert((), np.zeros(3), np.ones(3)))
    first, second, _ = (rows[0] @ affine[:-1] + affine[-1]).mean(0)
    assert first - second > 2


def test_anchors_are_named_alone_or_in_groups():
    ids = {0: "a", 3: "b", 4: "c+d", 7: "e"}
    assert anchors_by_name(["e", "a + b", "c+d"], ids) == [[7], [0, 3], [4]]
    with pytest.raises(InputError, match="twice"):
        anchors_by_name(["a", "b+a"], ids)
