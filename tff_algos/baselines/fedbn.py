# FORWARD
from tff_algos.baselines.finetune import FedBn as FedBn  # FORWARD
from tff_algos.baselines.finetune import FedBnOptions as FedBnOptions  # FORWARD
