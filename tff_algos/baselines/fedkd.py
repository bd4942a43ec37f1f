# FORWARD
from tff_algos.baselines.mutual import FedKd as FedKd  # FORWARD
from tff_algos.baselines.mutual import FedKdOptions as FedKdOptions  # FORWARD
from tff_algos.baselines.mutual import truncated as truncated  # FORWARD
