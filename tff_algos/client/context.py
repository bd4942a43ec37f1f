"""The context of one client in one round: its data, seed, learning rate and training loop."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.layer_patches import mixed_precision
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Nested, Weights
from keras_models.experts.routing import by_expert as by_row
from keras_models.tasks.base import Task
from tff_algos import runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client import loop
from tff_algos.client.augmentation import augment
from tff_algos.client.private import Mechanism, sealed
from tff_algos.client.step import Groups, Loss, Optimizer
from tff_algos.core.tracing import reusable
from tff_algos.core.types import Client, ClientResult
from tff_algos.options.local import LocalOptions
from tff_algos.options.person_privacy import steps_per_training
from tff_algos.options.rounds import AggregationOptions, FaultOptions

_FAULTS = -20  # folded into the run's seed, to give faults a stream of their own
_GOLDEN = 0.6180339887498949
_DEFAULT_SCALE = 10.0


class SimulatedFault(NamedTuple):
    """What goes wrong for one client in one round."""

    drops_out: Any = False
    straggles: Any = False
    work_fraction: tf.Tensor | None = None  # the share of each epoch that it completes
    update_scale: tf.Tensor | None = None  # what its update is multiplied by, if not 1


def draw_fault(
    options: FaultOptions, seed: int, round_number: Any, client: tf.Tensor
) -> SimulatedFault:
    """Draws what goes wrong for the client with this id in this round."""
    fault = SimulatedFault()
    if options.client_dropout or options.stragglers:
        draws = tf.random.stateless_uniform([3], derive_seed(seed, _FAULTS, round_number, client))
        drops_out = draws[0] < (options.client_dropout or 0.0)
        straggles = ~drops_out & (draws[1] < (options.stragglers or 0.0))
        fault = SimulatedFault(
            drops_out, straggles, tf.where(drops_out, 0.0, tf.where(straggles, draws[2], 1))
        )
    if options.corrupt_clients:
        scale = _DEFAULT_SCALE if options.corrupt_scale is None else options.corrupt_scale
        corrupt = _place(seed, client) < options.corrupt_clients
        fault = fault._replace(update_scale=tf.where(corrupt, -scale, 1.0))
    return fault


def _place(seed: int, client: tf.Tensor) -> tf.Tensor:
    """Maps a client id to a number in [0, 1) that is the same in every round. Steps of the golden
    ratio spread consecutive ids evenly, so about the requested share of clients is corrupt."""
    start = tf.random.stateless_uniform([], derive_seed(seed, _FAULTS), dtype=tf.float64)
    number = client % 2**32  # the bits above tell an ensemble's runs apart
    return (start + _GOLDEN * tf.cast(number, tf.float64)) % 1


class RoundConfig(NamedTuple):
    """How all clients train and fail, and how their updates are combined.

    Attributes:
        local: The options of the local training loop.
        seed: The run's seed. Inside a `computation` it is a tensor.
        strategy: Splits each batch over devices.
        faults: The faults to simulate.
        aggregation: How the server combines updates.
        label_mix: With `logit_adjustment`, models learn this mix of labels instead of each
            client's. If it is not known they learn none, and the predictor must add it.
        rate: Inside a `computation`, this tensor stands for `local.learning_rate`.
        logged_clients: With `--log_clients`, a number above every client's id. Otherwise 0.
        even_batches: Whether an epoch's batches are equally large. Real sites need that, because
            a last batch of one row would stand out in the update.
        people: If ε protects people, how many each client trains on, by the client's number. These
            counts must be public, or noisy.
    """

    local: LocalOptions
    seed: Any
    strategy: tf.distribute.Strategy | None = None
    faults: FaultOptions = FaultOptions()
    aggregation: Aggregation = Aggregation()
    label_mix: np.ndarray | None = None
    rate: tf.Tensor | None = None
    logged_clients: int = 0
    even_batches: bool = False
    people: Mapping[int, float] | None = None

    @property
    def learns_no_label_mix(self) -> bool:
        return bool(self.local.logit_adjustment) and self.label_mix is None

    @property
    def is_compiled(self) -> bool:
        """Whether XLA compiles the step. It can't if each step draws noise, which Python does."""
        wanted = self.local.compile == "on" or (self.local.compile == "auto" and runtime.gpus())
        return bool(wanted) and not self.aggregation.options.protects_people

    def computation(self, *specs: Nested) -> Callable[[Callable[..., Any]], tff.Computation]:
        """Works as `tff.tensorflow.computation`, for a function that takes this config first.

        Runs that differ only in their seed or their learning rate then share one graph.
        """
        constants = np.array([self.seed, 0], np.int64), np.float32(self.local.learning_rate)
        shared = self._replace(
            local=dataclasses.replace(self.local, learning_rate=0.0),
            seed=None,
            label_mix=self.label_mix if self.local.logit_adjustment else None,
            faults=self.faults.only(FaultOptions),
            aggregation=Aggregation(self.aggregation.options.only(AggregationOptions)),
        )

        def decorate(function: Callable[..., Any]) -> tff.Computation:
            @reusable(constants, *specs)
            def run(constants: tuple[tf.Tensor, tf.Tensor], *arguments: Any) -> Any:
                return function(shared._replace(seed=constants[0], rate=constants[1]), *arguments)

            return run

        return decorate

    def client_context(self, client: Client, round_number: Any, task: Task) -> "ClientContext":
        """Returns the context of one client in the round that follows `round_number` others."""
        offset, rows_held, mechanism = 0.0, tf.shape(client["y"])[0], None
        if self.aggregation.options.protects_people:
            mechanism = self._mechanism(client["id"])
            client, rows_held = sealed(client), tf.cast(mechanism.people, tf.int32)
        if self.local.logit_adjustment and task.has_classes:
            offset = training_offset(client["y"], task.outputs)
            offset -= 0.0 if self.label_mix is None else np.log(self.label_mix)
        seed = derive_seed(self.seed, round_number, client["id"])
        fault = draw_fault(self.faults, self.seed, round_number, client["id"])
        return ClientContext(
            self, client, rows_held, task, round_number, seed, offset, fault, mechanism=mechanism
        )

    def _mechanism(self, client: tf.Tensor) -> Mechanism:
        options, clip = self.aggregation.options, self.local.gradient_clip
        assert self.people and options.sampling_rate and options.noise_multiplier and clip
        is_client = tf.equal(tf.constant([*self.people], tf.int64), client)
        counts = np.array([*self.people.values()], np.float32)
        count = tf.reduce_sum(tf.where(is_client, counts, 0.0))
        return Mechanism(
            options.sampling_rate, clip, options.noise_multiplier, tf.maximum(count, 1.0)
        )


@dataclasses.dataclass(frozen=True)
class ClientContext:
    """What a client's step can use in one round.

    Attributes:
        training: The settings that all clients share.
        client: A dict with the client's `id`, and its rows `x` and `y`.
        rows_held: How many rows it has.
        task: What the model predicts.
        round: How many rounds came before this one.
        seed: A seed for stateless random ops, which differs for each client and round.
        offset: What `--logit_adjustment` adds to the logits in the loss.
        fault: The simulated fault of this client in this round.
        variant: What the round's `variant_of` returned for this client.
        run_loop: In a padded block, it replaces the training loop.
        row_weights: In a padded block, the weights of a batch's rows. Padding has 0.
        mechanism: If ε protects people, it makes each step's gradient. Only `train` can then read
            the rows, and `rows_held` is the public count of the client's people.
    """

    training: RoundConfig
    client: Client
    rows_held: tf.Tensor
    task: Task
    round: tf.Tensor
    seed: tf.Tensor
    offset: tf.Tensor | float
    fault: SimulatedFault
    variant: int = 0
    run_loop: Callable[..., ClientResult] | None = None
    row_weights: tf.Tensor | None = None
    mechanism: Mechanism | None = None

    @property
    def examples(self) -> tf.Tensor:
        """The number of examples in an epoch, which is the client's weight in a mean."""
        held, limit = self.rows_held, self.training.local.max_examples
        return tf.cast(
            tf.minimum(held, limit) if limit and not self.mechanism else held, tf.float32
        )

    @property
    def rate(self) -> tf.Tensor | float:
        """The clients' learning rate in this round, after warm-up and schedule."""
        local: Any = self.training.local
        rate = local.learning_rate if self.training.rate is None else self.training.rate
        done = tf.cast(self.round, tf.float32)
        if local.warmup_rounds:
            rate *= tf.minimum((done + 1) / (local.warmup_rounds + 1), 1.0)
        if local.schedule == "constant":
            return rate
        if not local.schedule_rounds:
            raise InputError(f"The schedule {local.schedule} needs an end. Set schedule_rounds.")
        # The schedule stops one round short of 0, so that every round trains.
        progress = tf.minimum(done, local.schedule_rounds - 1.0) / local.schedule_rounds
        if local.schedule == "step":
            return rate * tf.where(progress < 0.5, 1.0, tf.where(progress < 0.75, 0.1, 0.01))
        return rate * (
            1 - progress if local.schedule == "linear" else (1 + tf.cos(math.pi * progress)) / 2
        )

    def fold_in(self, *path: Any) -> "ClientContext":
        """Returns this context with another seed, for one of several local runs."""
        return dataclasses.replace(self, seed=derive_seed(self.seed, *path))

    def hold_out(self, share: float) -> tuple["ClientContext", tuple[tf.Tensor, tf.Tensor]]:
        """Splits off a share of the rows, the same ones in every round. Returns a context with the
        remaining rows, and the held-out `(x, y)`."""
        client, count = self.client, tf.shape(self.client["y"])[0]
        seed = derive_seed(self.training.seed, -4, client["id"])
        order = tf.argsort(tf.random.stateless_uniform([count], seed), stable=True)
        wanted = tf.cast(tf.math.ceil(share * tf.cast(count, tf.float32) - 1e-4), tf.int32)
        held = tf.minimum(wanted, tf.maximum(count - 1, 0))
        rest = {key: tf.gather(client[key], order[held:]) for key in "xy"}
        x, y = (tf.gather(client[key], order[:held]) for key in "xy")
        return dataclasses.replace(self, client={**client, **rest}, rows_held=count - held), (x, y)

    def optimizer(self, scale: Any = 1.0) -> Optimizer:
        """Returns the clients' optimizer, at `scale` times its rate."""
        local = self.training.local
        if local.optimizer == "adam":
            return tff.learning.optimizers.build_adam(scale * self.rate)
        return tff.learning.optimizers.build_sgdm(scale * self.rate, local.momentum or None)

    def loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns a batch's mean supervised loss, with any class weights or logit adjustment."""
        losses = self.task.loss(labels, logits + self.offset)
        return self.mean_loss(losses, labels, logits.shape[-1])

    def mean_loss(self, losses: tf.Tensor, labels: tf.Tensor, classes: int) -> tf.Tensor:
        """Returns the class-weighted mean of the rows' `losses`.

        It divides by the row count, since dividing by the total weight would undo the weighting on
        a client with one class.
        """
        weights = self.training.local.weight_of_each(classes)
        return tf.reduce_mean(
            self.unpadded(losses * tf.gather(weights, labels) if weights else losses)
        )

    def unpadded(self, values: tf.Tensor) -> tf.Tensor:
        """Weighs a batch's values, [rows, ...], so that a mean over its rows ignores padding."""
        return values if self.row_weights is None else values * by_row(self.row_weights, values)

    def train(
        self,
        loss: Loss,
        groups: Groups,
        statistics: Any,
        *,
        extra_inputs: tuple[tf.Tensor, ...] = (),
        optimizers: Mapping[str, Optimizer] | None = None,
        **hooks: Any,
    ) -> ClientResult:
        """Runs the local training loop on a loss, under all the options of local training.

        Args:
            loss: Takes `(groups, statistics, batch, seed)`, where a batch is `(x, y)`. It returns
                the batch's mean loss and the new statistics.
            groups: Maps names to the trainable weights.
            statistics: What the loss carries from batch to batch, such as batch norm's averages.
            extra_inputs: More tensors with a row for each example. A batch has them after `y`.
            optimizers: Replaces the usual optimizer for the groups that it names.
            **hooks: Further arguments of `loop.train`, such as `penalty`.

        Returns:
            The mean loss, the number of steps, and as `weights` the new `groups` and `statistics`.
        """
        local = self.training.local

        def augmented(groups: Groups, statistics: Any, batch: Any, seed: tf.Tensor) -> Any:
            if local.augment:
                batch = (augment(batch[0], local.augment, derive_seed(seed, -5)), *batch[1:])
            with mixed_precision(local.precision == "mixed"):
                return loss(groups, statistics, batch, seed)

        on_rows: Loss = augmented
        data: Any = (self.client["x"], self.client["y"], *extra_inputs)
        settings: dict[str, Any] = {
            "epochs": local.local_epochs,
            "batch_size": local.batch_size,
            "strategy": self.training.strategy,
            "compiled": self.training.is_compiled,
            "max_examples": local.max_examples,
            "even_batches": self.training.even_batches,
            "clip": local.gradient_clip,
        }
        if self.mechanism:  # it draws its own batches, so the loop only counts the steps
            on_rows = self.mechanism.noisy_loss(augmented, data, self.client["people"])
            rate = self.mechanism.sampling_rate
            data = tf.range(steps_per_training(rate, local.local_epochs, local.steps_per_epoch))
            settings = {"epochs": 1, "batch_size": 1}

        def regularised(groups: Groups, statistics: Any, batch: Any, seed: tf.Tensor) -> Any:
            value, statistics = on_rows(groups, statistics, batch, seed)
            if local.weight_decay:
                # The optimizer can't do this, since its weights may be offsets from the model's.
                kernels = [weight for weight in tf.nest.flatten(groups) if weight.shape.rank > 1]
                size = local.weight_decay * sum(map(tf.nn.l2_loss, kernels))
                value += size - tf.stop_gradient(size)  # adds to the gradient, not to the loss
            return value, statistics

        return loop.train(
            regularised,
            groups,
            statistics,
            data,
            optimizers={**dict.fromkeys(groups, self.optimizer()), **(optimizers or {})},
            seed=self.seed,
            work_fraction=self.fault.work_fraction,
            run_loop=self.run_loop,
            **settings,
            **hooks,
        )

    def train_model(self, network: Network, weights: Weights, **settings: Any) -> ClientResult:
        """Runs the local training loop on the task's loss.

        Args:
            network: The model.
            weights: Where training starts.
            **settings: Further arguments of `train`, such as `penalty`.

        Returns:
            What `train` returns, with the trainable weights in the group `model`.
        """

        def loss(groups: Groups, statistics: Any, batch: Any, seed: tf.Tensor) -> Any:
            x, y = batch
            output = network(Weights(groups["model"], statistics, weights.frozen), x, seed)
            return self.loss(y, output.logits) + output.penalty, output.statistics

        return self.train(loss, {"model": weights.trainable}, weights.statistics, **settings)


def training_offset(labels: tf.Tensor, classes: int) -> tf.Tensor:
    """Returns a client's log label frequencies, [classes].

    A model that trains with them added to its logits learns no client's label mix (logit
    adjustment; Menon et al. 2021).
    """
    smoothed = tf.math.unsorted_segment_sum(tf.ones_like(labels, tf.float32), labels, classes) + 1
    return tf.math.log(smoothed / tf.reduce_sum(smoothed))
