# FORWARD
from tff_algos.baselines.fedavg_variants import FedProx as FedProx  # FORWARD
from tff_algos.baselines.fedavg_variants import FedProxOptions as FedProxOptions  # FORWARD
from tff_algos.baselines.fedavg_variants import proximal_update as proximal_update  # FORWARD
