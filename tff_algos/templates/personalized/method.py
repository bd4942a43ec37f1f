# FORWARD
from tff_algos.templates.personal import PersonalMethod as PersonalMethod  # FORWARD  # noqa
