"""SWA (Izmailov et al. 2018, arXiv:1803.05407) as a client's work: it returns the mean of
checkpoints along one local run."""

import dataclasses
from typing import Any

import tensorflow as tf

from keras_models.network import Network, Weights
from keras_models.options import Options, option
from tff_algos.averaging import AveragingMethod, Worked
from tff_algos.local_training import Trained
from tff_algos.options import SILO_DEFAULTS
from tff_algos.rounds import Update
from tff_algos.visits import Visit


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwaOptions(Options):
    snapshots: int = option(4, "Checkpoints to average, one every --local_epochs.", least=1)


def averaged_run(network: Network, start: Weights, visit: Visit, snapshots: int) -> Worked:
    def share_of(trained: Trained) -> Any:
        own = (Update.between(start, Worked.of(trained, start).weights), trained.loss)
        return tf.nest.map_structure(lambda tensor: tensor / snapshots, own)

    def go_on(number: tf.Tensor, last: Trained, mean: Any) -> Any:
        weights = Worked.of(last, start).weights
        trained = visit.along(number).train_model(
            network, weights, optimizer_states=last.optimizer_states
        )
        return number + 1, trained, tf.nest.map_structure(tf.add, mean, share_of(trained))

    first = visit.train_model(network, start)
    _, _, (update, loss) = tf.while_loop(
        lambda number, *_: number < snapshots, go_on, (1, first, share_of(first))
    )
    return Worked(update.added_to(start), loss, snapshots * first.steps)


class Swa(AveragingMethod):
    options_class = SwaOptions
    defaults = SILO_DEFAULTS

    def work(self, network: Network, weights: Weights, visit: Visit) -> Worked:
        return averaged_run(network, weights, visit, self.options.snapshots)
