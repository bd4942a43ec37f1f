# FORWARD
from keras_models.personalized.baselines import LocalLayers as LocalLayers  # FORWARD
from keras_models.personalized.baselines import find_layers as find_layers  # FORWARD
