# FORWARD
from tff_algos.templates.personal import ArchitectureOptions as ArchitectureOptions  # FORWARD  # noqa
