# FORWARD
from tff_algos.baselines.references import Ensemble as Ensemble  # FORWARD
from tff_algos.baselines.references import EnsembleOptions as EnsembleOptions  # FORWARD
