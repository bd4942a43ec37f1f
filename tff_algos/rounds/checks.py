# FORWARD
from tff_algos.rounds.step import Checked as Checked  # FORWARD
from tff_algos.rounds.step import Report as Report  # FORWARD
from tff_algos.rounds.step import add_up_metrics as add_up_metrics  # FORWARD
from tff_algos.rounds.step import assess as assess  # FORWARD
from tff_algos.rounds.step import check_client as check_client  # FORWARD
from tff_algos.rounds.step import clipped as clipped  # FORWARD
from tff_algos.rounds.step import discard_invalid as discard_invalid  # FORWARD
from tff_algos.rounds.step import expected_report as expected_report  # FORWARD
from tff_algos.rounds.step import metrics_of as metrics_of  # FORWARD
