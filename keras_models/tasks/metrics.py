# FORWARD
from keras_models.tasks.registry import BY_CLASS as BY_CLASS  # FORWARD
from keras_models.tasks.registry import ENOUGH_OF_A_CLASS as ENOUGH_OF_A_CLASS  # FORWARD
from keras_models.tasks.registry import counted_clients as counted_clients  # FORWARD
from keras_models.tasks.registry import main_metric as main_metric  # FORWARD
from keras_models.tasks.registry import worst_tenth as worst_tenth  # FORWARD
