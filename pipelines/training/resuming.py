# FORWARD
from pipelines.training.stage import checkpoint_to_resume as checkpoint_to_resume  # FORWARD
from pipelines.training.stage import options_of as options_of  # FORWARD
from pipelines.training.stage import public_checksum as public_checksum  # FORWARD
from pipelines.training.stage import take_over as take_over  # FORWARD
