# FORWARD
from tff_algos.baselines.class_features import FedGen as FedGen  # FORWARD
from tff_algos.baselines.class_features import FedGenOptions as FedGenOptions  # FORWARD
