# FORWARD
from keras_models.tasks.targets import ranks_of  # FORWARD  # noqa
