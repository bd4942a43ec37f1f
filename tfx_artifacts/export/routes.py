# FORWARD
from tfx_artifacts.export.signatures import Routes as Routes  # FORWARD
from tfx_artifacts.export.signatures import Tensors as Tensors  # FORWARD
from tfx_artifacts.export.signatures import assertions as assertions  # FORWARD
from tfx_artifacts.export.signatures import checked_label_mix as checked_label_mix  # FORWARD
from tfx_artifacts.export.signatures import is_familiar as is_familiar  # FORWARD
from tfx_artifacts.export.signatures import within_budget as within_budget  # FORWARD
