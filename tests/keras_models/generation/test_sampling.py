import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.architectures.transformers import using_cache
from keras_models.core.network import Network
from keras_models.generation.sampling import Writer, sample

LENGTH, END = 8, 29
SPEC = ModelSpec(
    "gpt-2-64", (LENGTH,), 30, tokens=30, task={"kind": "next_token", "length": LENGTH}
)


def own_model():
    layers = [keras.Input([LENGTH], dtype="int32"), keras.layers.Embedding(30, 8)]
    layers += [keras.layers.Conv1D(8, 7, padding="causal"), keras.layers.Dense(30)]
    return SPEC.fit(keras.Sequential(layers), 0)


def sampler(network, change=lambda logits: logits):
    weights = network.get_weights()
    writer = Writer(lambda x: change(network(weights, x).logits), [network], {})

    @tf.function(autograph=False)
    def write(prompt, tokens, temperature, seed):
        settings = {"tokens": tokens, "temperature": temperature, "seed": seed}
        return sample(writer, prompt, length=LENGTH, end=END, **settings)

    specs = [([None], tf.int32), ([], tf.int32), ([], tf.float32), ([], tf.int32)]
    graph = write.get_concrete_function(*(tf.TensorSpec(*spec) for spec in specs))
    return lambda prompt, *rest: graph(tf.constant(prompt, tf.int32), *map(tf.constant, rest))


def test_the_cache_gives_the_logits_of_the_whole_window():
    network, x = Network(SPEC.build()), np.int32([[END, 3, 1, 4, 1, 5, 9, 2]])
    weights = network.get_weights()

    @tf.function(input_signature=[tf.TensorSpec([1, None], tf.int32)] * 2, autograph=False)
    def in_two(first, second):
        with using_cache() as cache:
            network(weights, first)
        with using_cache(cache):
            return network(weights, second).logits

    for cut in (1, 5, 7):
        np.testing.assert_allclose(
            in_two(x[:, :cut], x[:, cut:]), network.model(x)[:, cut:], atol=1e-5
        )


@pytest.mark.parametrize("build", [SPEC.build, own_model])
def test_greedy_text_is_that_of_reading_the_sliding_window_anew(build):
    network = Network(build())
    write = sampler(network, lambda logits: logits - 99 * tf.one_hot(END, 30))
    for prompt in ([], [*range(11)]):
        ids = [END, *prompt]
        start = max(len(ids) - LENGTH, 0)
        for _ in range(14):
            start = len(ids) - LENGTH // 2 if len(ids) - start > LENGTH else start
            window = np.int32([[*ids[start:], *[END] * LENGTH][:LENGTH]])
            ids.append(int(np.argmax(network.model(window)[0, len(ids) - start - 1, :END])))
        assert write(prompt, 14, 0.0, 0).numpy().tolist() == ids[len(prompt) + 1 :]


def test_draws_follow_the_tempered_probabilities_and_stop_at_the_end():
    fixed = np.float32([0, np.log(3) / 2, *[-99] * 27, -1.5])  # at temperature 1/2, 1 : 3 : 0.05
    write = sampler(Network(own_model()), lambda logits: 0 * logits + fixed)
    texts = [write([], 4000, 0.5, seed).numpy() for seed in range(25)]
    assert np.concatenate(texts).mean() == pytest.approx(0.75, abs=0.03)
    assert 40 < np.mean([*map(len, texts)]) < 160
    np.testing.assert_array_equal(write([], 4000, 0.5, 3), texts[3])
    assert write([], 0, 0.5, 3).shape == (0,)
