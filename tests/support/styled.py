"""Clients that differ in how each class looks and in their label mix, and a model for them."""

import keras
import numpy as np

from keras_models.core.network import Network
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel

CLASSES, WIDTH = 3, 6
CENTERS = 2.5 * np.eye(CLASSES, WIDTH)


def client(seed, *, shift=0.0, concentration=None, rows=150):
    """Each class lies `shift` from its centre in every direction, and has unit variance."""
    random = np.random.default_rng(seed)
    mix = random.dirichlet([concentration / CLASSES] * CLASSES) if concentration else None
    y = random.choice(CLASSES, rows, p=mix).astype(np.int32)
    means = CENTERS + random.normal(0, shift, CENTERS.shape)
    return np.float32(means[y] + random.normal(size=(rows, WIDTH))), y


def predictor():
    layers = [keras.Input([WIDTH]), keras.layers.Dense(WIDTH), keras.layers.Dense(CLASSES)]
    return Adapted(SingleModel(Network(keras.Sequential(layers)), adapt=True))


def parameters(adapted, sureness=1.0):
    """With a `sureness` of 1, the model is the Bayes classifier of clients without a shift."""
    offset = np.full(WIDTH, 20.0)  # where a square root is nearly linear
    bias = -offset @ CENTERS.T - np.sum(CENTERS**2, axis=1) / 2
    weights = [np.eye(WIDTH), offset, sureness * CENTERS.T, sureness * bias]
    adapted.network.model.set_weights(weights)
    mix = np.full(CLASSES, 1 / CLASSES, np.float32)
    return Parameters(adapted.network.get_weights(), {"label_mix": mix})
