# FORWARD
from keras_models.architectures.transformers import CausalTransformer as CausalTransformer  # FORWARD
from keras_models.architectures.transformers import untrained_gpt as untrained_gpt  # FORWARD
from keras_models.architectures.transformers import has_cache as has_cache  # FORWARD
from keras_models.architectures.transformers import require_causal as require_causal  # FORWARD
from keras_models.architectures.transformers import TiedHead as TiedHead  # FORWARD
