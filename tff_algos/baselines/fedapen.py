# FORWARD
from tff_algos.baselines.mutual import FedApen as FedApen  # FORWARD
from tff_algos.baselines.mutual import FedApenOptions as FedApenOptions  # FORWARD
