# FORWARD
from tff_algos.templates.personal import PersonalProcess as PersonalProcess  # FORWARD  # noqa
from tff_algos.templates.personal import build_personalization as build_personalization  # FORWARD  # noqa
