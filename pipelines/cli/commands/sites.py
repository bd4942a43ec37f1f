"""The commands that make and run a real federation."""

from pipelines.cli.commands.command import Command, out
from pipelines.cli.commands.data import INPUT
from pipelines.cli.commands.training import SETTINGS
from pipelines.data.options import PartitionOptions
from pipelines.options.sites import ProvisionOptions, SitePolicy
from pipelines.options.training import TrainOptions
from tff_algos.options.local import LocalOptions

_KIT = {"help": "The coordinator's kit: KITS/coordinator."}
COMMANDS = {
    "provision": Command(
        "Write the kits of a real federation: certificates for its coordinator and each site.",
        {"--out": out("The folder to write the kits in.")},
        (ProvisionOptions,),
        writes=True,
    ),
    "coordinator": Command(
        "Connect the sites and `train`, until it is stopped.",
        {"kit": _KIT},
    ),
    "site": Command(
        "Hold one site's rows and work on them for the coordinator, until it is stopped.",
        {
            "kit": {"help": "This site's kit, such as KITS/sites/a."},
            "input": INPUT,
            "--state": {
                "required": True,
                "metavar": "DIR",
                "help": "The folder for this site's rows, private models and log of messages.",
            },
        },
        (SitePolicy, PartitionOptions),
    ),
    "job": Command(
        "Write a run as a job for an NVIDIA FLARE system that is already running.",
        {
            "--out": out("The job's folder. Its name is the run's."),
            "--sites": {"required": True, "help": "FLARE's clients, with commas between."},
            **SETTINGS,
        },
        (TrainOptions, LocalOptions),
        writes=True,
    ),
    "revoke": Command(
        "Shut a site out of a federation.",
        {"kit": _KIT, "site": {"help": "The site's name."}},
    ),
}
