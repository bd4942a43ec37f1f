# FORWARD
from pipelines.deployment.predict import generate as generate  # FORWARD
