# FORWARD
from tff_algos.options.distillation import Prototype as Prototype  # FORWARD
from tff_algos.templates.prototypes import PrototypeMethod as PrototypeMethod  # FORWARD
