# FORWARD
from keras_models.predictors.single import Gate as Gate  # FORWARD
from keras_models.predictors.single import GatedEnsemble as GatedEnsemble  # FORWARD
from keras_models.predictors.single import GatedMembers as GatedMembers  # FORWARD
from keras_models.predictors.single import new_gate as new_gate  # FORWARD
from keras_models.predictors.single import with_own_gate as with_own_gate  # FORWARD
