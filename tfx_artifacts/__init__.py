"""How artifacts are written; export, blessing, pushing, lineage and the model server.

Needs neither TFF nor Beam.
"""

import keras_models  # noqa: F401  (sets TensorFlow's environment before anything imports it)
