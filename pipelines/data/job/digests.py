# FORWARD
from pipelines.data.job.blocks import digests_of as digests_of  # FORWARD
from pipelines.data.job.blocks import listed as listed  # FORWARD
