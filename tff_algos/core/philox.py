"""TensorFlow's stateless random ops as arithmetic, for many seeds at once.

TensorFlow's own kernels take one seed at a time, and XLA's give other numbers than they do. These
functions give the numbers of the kernels, whether they are compiled or not. The generator is
Philox4x32-10 (Salmon et al. 2011). Every argument and result has a row for each seed.
"""

import tensorflow as tf

_LOW = 2**32 - 1
_SCRAMBLING_KEY = 0x02461E293EC8F720  # in TensorFlow's `GenerateKey`
_ANY = tf.TensorSpec(None, tf.uint64)


def key_and_counter(seeds: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the key, [seeds, 1], and the first counter, [seeds, 2], of each seed's stream."""
    low, high = tf.split(tf.bitcast(tf.cast(seeds, tf.int64), tf.uint64), 2, axis=1)
    a, b, c, d = _philox(tf.constant(_SCRAMBLING_KEY, tf.uint64), low, high)
    return _joined(a, b), tf.concat([tf.zeros_like(low), _joined(c, d)], 1)


def words(keys: tf.Tensor, counters: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns the first `count` 32-bit words of each stream, as uint64."""
    places = tf.cast(tf.range((count + 3) // 4), tf.uint64)
    fours = _philox(keys, counters[:, :1] + places, counters[:, 1:])
    return tf.reshape(tf.stack(fours, -1), [tf.shape(keys)[0], -1])[:, :count]


def unit_floats(words: tf.Tensor) -> tf.Tensor:
    """Turns words into float32 numbers from 0 up to 1."""
    return tf.cast(tf.cast(words & (2**23 - 1), tf.int32), tf.float32) / 2**23


def long_integers(words: tf.Tensor) -> tf.Tensor:
    """Turns each pair of words into an int64."""
    return tf.bitcast(_joined(words[:, ::2], words[:, 1::2]), tf.int64)


@tf.function(input_signature=[_ANY] * 3, autograph=False)  # traced once, as it has 170 ops
def _philox(key: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> list[tf.Tensor]:
    """Returns the four words of a key and a 128-bit counter. The arguments broadcast."""
    (k0, k1), (a, b), (c, d) = map(_halves, (key, low, high))
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return [a, b, c, d]


def _halves(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return number & _LOW, tf.bitwise.right_shift(number, 32)


def _joined(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    return low | tf.bitwise.left_shift(high, 32)
