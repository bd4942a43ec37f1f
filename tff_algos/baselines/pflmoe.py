# FORWARD
from tff_algos.baselines.finetune import GateWork as GateWork  # FORWARD
from tff_algos.baselines.finetune import PflMoe as PflMoe  # FORWARD
from tff_algos.baselines.finetune import PflMoeOptions as PflMoeOptions  # FORWARD
