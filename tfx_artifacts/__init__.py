"""How artifacts are written, and SavedModel export. Needs neither TFF nor Beam."""

import keras_models  # noqa: F401  (sets TensorFlow's environment before anything imports it)
