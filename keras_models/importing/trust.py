# FORWARD
from keras_models.base.trust import Untrusted as Untrusted  # FORWARD  # noqa
from keras_models.base.trust import only as only  # FORWARD  # noqa
from keras_models.base.trust import require_trusted as require_trusted  # FORWARD  # noqa
