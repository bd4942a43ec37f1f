# FORWARD
from tff_algos.baselines.fedavg_variants import FedOpt as FedOpt  # FORWARD
from tff_algos.baselines.fedavg_variants import FedOptOptions as FedOptOptions  # FORWARD
