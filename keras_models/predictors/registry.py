# FORWARD
from keras_models.predictor_registry import build_predictor as build_predictor  # FORWARD
