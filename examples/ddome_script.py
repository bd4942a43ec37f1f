from tff_algos import DdomeOptions, build_ddome, use_local_runtime  # first: it quiets TensorFlow
import keras
import numpy as np
from sklearn.datasets import load_digits

use_local_runtime()  # optional: without it, TFF's own runtime runs the rounds
x, y = load_digits(return_X_y=True)  # client i sees its 100 digits turned by i quarter turns
data = [(np.rot90(x[i::18].reshape(-1, 8, 8) / 16, i, (1, 2)), y[i::18]) for i in range(18)]
server_x, server_y = (np.concatenate(part) for part in zip(*data[12:16], strict=True))

Dense, Flatten = keras.layers.Dense, keras.layers.Flatten
common = keras.Sequential([Flatten(), Dense(64, "relu"), Dense(10, "softmax")])
common.compile("adam", "sparse_categorical_crossentropy")
common.fit(server_x, server_y, epochs=30, verbose=0)
common = keras.Model(common.inputs[0], common.outputs[0])  # uncompiled, as rounds need it

process = build_ddome(lambda: common, common, server_x, options=DdomeOptions(experts=4, top_k=2))
cohort = [process.client(data[i], id=i, anchor=i if i < 4 else None) for i in range(12)]
state = process.initialize()
for _ in range(60):
    state, metrics = process.next(state, cohort)

new = process.zero_shot(state, data[17][0])  # never trained, and shows no labels
print("expert", np.bincount(new["expert"]).argmax())
print("accuracy", np.mean(new["probabilities"].argmax(1) == data[17][1]))
