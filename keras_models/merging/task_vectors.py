# FORWARD
from keras_models.merging.rules import TaskVectors as TaskVectors  # FORWARD
