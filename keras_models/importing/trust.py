# FORWARD
from keras_models.base.trust import Untrusted as Untrusted  # FORWARD
from keras_models.base.trust import only as only  # FORWARD
from keras_models.base.trust import require_trusted as require_trusted  # FORWARD
