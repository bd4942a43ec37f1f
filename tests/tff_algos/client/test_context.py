import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.tasks.classification import Classification
from support import models
from tff_algos import LocalOptions
from tff_algos.client.augmentation import augment
from tff_algos.client.context import RoundConfig
from tff_algos.methods.lss import LssOptions, superior_soup

X, Y = models.rows(9, 0)
SEED = tf.constant([1, 2], tf.int64)


def context(round_number=0, **options):
    client = {"id": 0, "x": tf.constant(X), "y": tf.constant(Y)}
    return RoundConfig(LocalOptions(**options), 0).client_context(
        client, round_number, Classification(models.CLASSES)
    )


def test_a_step_weighs_classes_decays_kernels_and_is_clipped_at_the_rounds_rate():
    network, by_class = Network(models.tiny()), np.array([0.5, 1, 3])
    start = network.get_weights()
    start = start._replace(trainable=tuple(one + 0.1 for one in start.trainable))
    options = {"weight_decay": 0.2, "gradient_clip": 0.4, "schedule": "linear"}
    own = context(1, learning_rate=1, class_weights="0.5,1,3", schedule_rounds=4, **options)
    trained = own.train_model(network, tf.nest.map_structure(tf.constant, start))

    def fit(weights):
        return -(log_softmax(models.logits(weights, X), 1)[range(9), Y] * by_class[Y]).mean()

    slopes = models.gradient(
        lambda w: fit(w) + 0.1 * ((w[0] ** 2).sum() + (w[2] ** 2).sum()), start.trainable
    )
    length = np.sqrt(sum((slope**2).sum() for slope in slopes))
    assert length > 0.4
    expected = models.combine((1, start.trainable), (-0.75 * 0.4 / length, slopes))
    models.assert_close(trained.weights.groups["model"], expected)
    models.assert_close(trained.loss, fit(start.trainable))


def test_weight_decay_pulls_a_soups_member_towards_zero_not_towards_its_start():
    network, plain = (
        Network(models.tiny()),
        LssOptions(pool_size=1, interpolation="off", affinity=0, diversity=0),
    )
    start = network.get_weights()

    def kernel(decay):
        own = context(learning_rate=0.5, weight_decay=decay)
        work = tf.function(lambda w: superior_soup(network, w, own, plain), autograph=False)
        return work(start).weights.trainable[0]

    models.assert_close(kernel(0.4) - kernel(0), -0.5 * 0.4 * start.trainable[0] / 2)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"warmup_rounds": 3}, [0.25, 0.5, 0.75, 1, 1]),
        ({"schedule": "step"}, [1, 1, 0.1, 0.01, 0.01]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447, 0.146447]),
    ],
)
def test_the_rate_follows_its_schedule_and_stays_at_its_last(options, rates):
    found = [context(n, learning_rate=1, schedule_rounds=4, **options).rate for n in range(5)]
    models.assert_close(found, rates)


def test_class_weights_come_from_the_population_or_by_name():
    def resolved(weights):
        return LocalOptions(class_weights=weights).resolved(["a", "b=c"], [0.8, 0.2], 5)

    assert resolved("balanced").weight_of_each(2) == [0.625, 2.5]
    assert resolved("b=c=4").weight_of_each(2) == [1, 4]
    for bad in ("1", "1,-1", "0,0", "1,nan", "a=x", "z=1", "balance"):
        with pytest.raises(InputError):
            resolved(bad)
    with pytest.raises(InputError, match="Pass only one"):
        LocalOptions(class_weights="balanced", adapt=True)


def test_each_image_is_flipped_and_shifted_on_its_own_as_the_seed_says(random):
    image = random.normal(size=(8, 8, 2)).astype(np.float32)
    batch = tf.constant(np.stack([image] * 300))
    found = augment(batch, ["flip", "shift"], SEED).numpy()
    padded = [np.pad(one, [(1, 1), (1, 1), (0, 0)], "edge") for one in (image, image[:, ::-1])]
    possible = {p[a : a + 8, b : b + 8].tobytes() for p in padded for a, b in np.ndindex(3, 3)}
    assert {one.tobytes() for one in found} == possible
    np.testing.assert_array_equal(found, augment(batch, ["shift", "flip"], SEED))
    assert (found != augment(batch, ["flip", "shift"], SEED + 1).numpy()).any()


def test_training_sees_masked_rows_and_a_table_cannot_be_flipped():
    def loss(groups, statistics, batch, seed):
        return tf.reduce_mean(tf.cast(tf.equal(batch[0], 0), tf.float32)), statistics

    masked = context(augment="mask", local_epochs=100).train(loss, {"model": (tf.ones(1),)}, ())
    assert 0.08 < masked.loss < 0.12
    with pytest.raises(InputError, match="reads images"):
        augment(tf.constant(X), ["flip"], SEED)
