# FORWARD
from tff_algos.baselines.fedavg_variants import Swa as Swa  # FORWARD
from tff_algos.baselines.fedavg_variants import SwaOptions as SwaOptions  # FORWARD
