# FORWARD
from tff_algos.baselines.fedavg_variants import Soups as Soups  # FORWARD
from tff_algos.baselines.fedavg_variants import SoupsOptions as SoupsOptions  # FORWARD
from tff_algos.baselines.fedavg_variants import greedy_mean as greedy_mean  # FORWARD
