# FORWARD
from keras_models.core.layer_patches import mixed_precision as mixed_precision  # FORWARD
