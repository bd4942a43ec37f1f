# FORWARD
from tff_algos.baselines.finetune import LoneWork as LoneWork  # FORWARD
from tff_algos.baselines.finetune import Standalone as Standalone  # FORWARD
