import numpy as np
import pytest

from keras_models.base.errors import InputError
from support import models
from tff_algos.methods.ddome import anchors


def test_clients_cluster_by_kind_though_their_labels_differ_more(random):
    kinds, of_label, of_kind = (
        np.arange(60) % 3,
        random.normal(size=(6, 20)),
        random.normal(size=(3, 20)),
    )
    counts = np.array([20 * random.permutation([1, 1, 0, 0, 0, 0]) for _ in kinds])
    embeddings = 10 * counts / 40 @ of_label + of_kind[kinds]
    groups = anchors.by_clustering([*map(anchors.ClientSummary, embeddings, counts)], 3, 4, seed=0)
    assert sorted(kinds[group].tolist() for group in groups) == [[0] * 4, [1] * 4, [2] * 4]
    assert all(counts[group].sum(axis=0).all() for group in groups)


def test_a_client_reports_only_its_mean_embedding_and_label_counts():
    x, y = models.rows(7, 0)
    (report,) = anchors.collect_reports([lambda: (x, y)], models.WIDTH, models.CLASSES)
    models.assert_close(report, (x.mean(0), np.bincount(y)))


def test_anchors_are_named_alone_or_in_groups():
    ids = {0: "a", 3: "b", 4: "c+d", 7: "e"}
    assert anchors.by_name(["e", "a + b", "c+d"], ids) == [[7], [0, 3], [4]]
    with pytest.raises(InputError, match="twice"):
        anchors.by_name(["a", "b+a"], ids)
