# FORWARD
from keras_models.adaptation.calibration import calibrated as calibrated  # FORWARD
