# FORWARD
from keras_models.generation.sampling import Writer as Writer  # FORWARD
