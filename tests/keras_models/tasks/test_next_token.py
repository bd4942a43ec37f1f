import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.personalized.mixture import PersonalMixture
from keras_models.tasks.next_token import NextToken

TASK = {"kind": "next_token", "length": 6}
SPEC = ModelSpec("gpt-1-8", (6,), 9, tokens=9, task=TASK)


def test_the_loss_and_the_metrics_are_scikit_learns_without_the_padding(random):
    task, logits = NextToken(9, TASK), random.normal(size=(5, 6, 9)).astype(np.float32)
    ids, sizes = random.integers(0, 9, (5, 6)), random.integers(1, 4, (5, 6))
    sizes[1, 2:] = sizes[3, 5:] = 0
    y, real = tf.constant(np.stack([ids, sizes], 2), tf.int32), sizes > 0
    nats = log_loss(ids[real], softmax(logits[real], 1), labels=range(9))
    expected = {
        "bits_per_byte": nats / np.log(2) * real.sum() / sizes.sum(),
        "perplexity": np.exp(nats),
        "accuracy": accuracy_score(ids[real], logits[real].argmax(1)),
    }
    scores = task.scores(task.measure(y, task.predict(tf.constant(logits))))
    assert {name: float(score) for name, score in scores.items()} == pytest.approx(
        expected, rel=1e-5
    )
    assert np.mean(task.loss(y, logits)) == pytest.approx(nats, rel=1e-5)
    named = NextToken(9, {**TASK, "loss": "categorical_crossentropy"})
    assert np.mean(named.loss(y, tf.constant(logits))) == pytest.approx(nats, rel=1e-5)
    counts = np.arange(9)
    guessed = task.scores(task.measure(y, task.guess(y, counts)))["perplexity"]
    assert float(guessed) == pytest.approx(np.exp(-np.log((ids[real] + 1) / 45).mean()), rel=1e-5)


def test_a_clients_logits_never_exist_all_at_once():
    network = Network(SPEC.build())
    network.task.rows_at_once, measure, rows = 4, network.task.measure, []

    def watched(y, prediction):
        tf.numpy_function(rows.append, [tf.shape(prediction["logits"])[0]], [])
        return measure(y, prediction)

    network.task.measure = watched
    x, y = tf.ones([10, 6], tf.int32), tf.ones([10, 6, 2], tf.int32)
    scores = tf.function(network.score, autograph=False)(network.get_weights(), x, y)
    assert float(scores["loss"]) == pytest.approx(np.mean(network.task.loss(y, network.model(x))))
    assert rows == [4, 4, 2]


def test_no_logit_of_a_personal_mixture_depends_on_a_later_token():
    private, shared = (Network(SPEC.build(seed)) for seed in (0, 1))
    settings = {"gate_width": 4, "gate_start": 0.5, "shared_weight": None, "averaged": True}
    mixture = PersonalMixture(private, shared, 0, **settings)
    x = tf.constant([[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 7, 7]])
    first, second = tf.function(mixture.predict, autograph=False)(mixture.start, x)["logits"]
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-6)
    assert np.abs(first[3] - second[3]).max() > 1e-3


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: keras.layers.Conv1D(4, 3, padding="same"), "reads later tokens"),
        (keras.layers.GlobalAveragePooling1D, r"need \(6, 9\)"),
    ],
)
def test_a_users_model_must_be_causal(layer, message):
    start = [keras.Input([6], dtype="int32"), keras.layers.Embedding(9, 4)]
    with pytest.raises(InputError, match=message):
        SPEC.fit(keras.Sequential([*start, layer(), keras.layers.Dense(9)]), 0)
