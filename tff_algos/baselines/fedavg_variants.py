# FORWARD
from tff_algos.baselines.fedavg import FedOpt as FedOpt  # FORWARD
from tff_algos.baselines.fedavg import FedOptOptions as FedOptOptions  # FORWARD
from tff_algos.baselines.fedavg import FedProx as FedProx  # FORWARD
from tff_algos.baselines.fedavg import FedProxOptions as FedProxOptions  # FORWARD
from tff_algos.baselines.fedavg import Soups as Soups  # FORWARD
from tff_algos.baselines.fedavg import SoupsOptions as SoupsOptions  # FORWARD
from tff_algos.baselines.fedavg import Swa as Swa  # FORWARD
from tff_algos.baselines.fedavg import SwaOptions as SwaOptions  # FORWARD
from tff_algos.baselines.fedavg import greedy_mean as greedy_mean  # FORWARD
from tff_algos.baselines.fedavg import proximal_update as proximal_update  # FORWARD
