# FORWARD
from tff_algos.methods.ddome.extensions.privacy import PrivateRound as PrivateRound  # FORWARD
