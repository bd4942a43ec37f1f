# FORWARD
from keras_models.preprocessing.encoders import WindowEncoder as WindowEncoder  # FORWARD
from keras_models.preprocessing.encoders import Windows as Windows  # FORWARD
