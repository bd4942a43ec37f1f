"""Wrote this folder's files, under Keras 3.15 with KERAS_BACKEND=numpy: another release and backend."""

import keras
import numpy as np
from keras import layers

x, step = keras.Input((4, 3)), keras.Input((4, 2))
inner = keras.Model(step, layers.BatchNormalization()(layers.Dense(2, "silu")(step)))
steps = inner(layers.Bidirectional(layers.LSTM(1, return_sequences=True))(x))
steps = layers.Add()([steps, steps + layers.MultiHeadAttention(1, 2)(steps, steps)])
model = keras.Model(x, layers.Dense(3, "softmax")(layers.Flatten()(layers.LeakyReLU(0.1)(steps))))

random = np.random.default_rng(0)
model.set_weights([random.uniform(0.1, 1, one.shape) for one in model.weights])
rows = random.normal(size=(5, 4, 3)).astype(np.float32)
np.savez("expected.npz", x=rows, y=model(rows, training=False))
model.save("model.keras")
model.save("model.h5")
