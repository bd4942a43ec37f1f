# FORWARD
from pipelines.data.inputs import Inputs as Inputs  # FORWARD  # noqa
from pipelines.data.inputs import open_inputs as open_inputs  # FORWARD  # noqa
from pipelines.data.inputs import request_for as request_for  # FORWARD  # noqa
