# FORWARD
from tff_algos.baselines.class_features import FedProto as FedProto  # FORWARD
from tff_algos.baselines.class_features import FedProtoOptions as FedProtoOptions  # FORWARD
