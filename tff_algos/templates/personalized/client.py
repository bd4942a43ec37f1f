# FORWARD
from tff_algos.templates.personal import PersonalWork as PersonalWork  # FORWARD  # noqa
from tff_algos.templates.personal import Upload as Upload  # FORWARD  # noqa
from tff_algos.templates.personal import train_parts as train_parts  # FORWARD  # noqa
from tff_algos.templates.personal import PartsLoss as PartsLoss  # FORWARD  # noqa
