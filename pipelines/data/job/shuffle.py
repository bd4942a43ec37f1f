# FORWARD
from pipelines.data.job.blocks import PIECE as PIECE  # FORWARD
from pipelines.data.job.blocks import Layout as Layout  # FORWARD
from pipelines.data.job.blocks import Placing as Placing  # FORWARD
from pipelines.data.job.blocks import Written as Written  # FORWARD
from pipelines.data.job.blocks import place as place  # FORWARD
from pipelines.data.job.blocks import write as write  # FORWARD
