# FORWARD
from keras_models.experts.routing import Router as Router  # FORWARD
from keras_models.experts.routing import Routing as Routing  # FORWARD
from keras_models.experts.routing import TwoLevelRouter as TwoLevelRouter  # FORWARD
from keras_models.experts.routing import build_router as build_router  # FORWARD
