"""DP-SGD (Abadi et al. 2016, arXiv:1607.00133) for the people of one client.

A client's step sees its rows only as `Sealed` tensors, which the training loop alone opens. All
else that the step computes therefore follows from public numbers and from noisy gradients.
"""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core import constraints
from tff_algos.client.clipping import clipped_sum
from tff_algos.client.step import Groups, Loss
from tff_algos.core import noise_ops
from tff_algos.core.types import Client


@dataclasses.dataclass(frozen=True)
class Sealed:
    """Holds a tensor with a client's rows, and refuses to act as one."""

    rows: tf.Tensor

    def __tf_tensor__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "This method reads a client's rows outside the training loop, which ε does not cover. "
            "Choose another, or leave out --privacy_unit person."
        )


def sealed(client: Client) -> Client:
    """Seals all but a member's scalars, such as its id, which the server gave it."""
    return {name: Sealed(value) if value.shape.rank else value for name, value in client.items()}


class Mechanism(NamedTuple):
    """How a step's gradient is made. None of these may depend on the rows without noise.

    Attributes:
        people: About how many people the client has. It only scales the result.
    """

    sampling_rate: float
    clip: float
    noise_multiplier: float
    people: tf.Tensor

    def noisy_loss(self, loss: Loss, data: tuple[Sealed, ...], people: Sealed) -> Loss:
        """Returns a loss that is always 0, and whose gradient is the noisy gradient of `loss`.

        It ignores its batch and its seed, which the server could know, and samples people itself.
        """
        order = tf.argsort(people.rows, stable=True)
        _, person_of_row, sizes = tf.unique_with_counts(tf.gather(people.rows, order))
        columns = tuple(column.rows for column in data)

        def noisy(groups: Groups, statistics: Any, *_: Any) -> Any:
            if tf.nest.flatten(statistics):
                raise InputError(
                    "A private run can't train batch norm: its statistics describe the clients' "
                    "rows. Use group norm (resnet8+gn), or freeze it."
                )

            def row_loss(weights: Groups, row: Any, seed: tf.Tensor) -> tf.Tensor:
                return loss(weights, statistics, row, seed)[0]

            is_drawn = noise_ops.coin_flips(tf.size(sizes), self.sampling_rate)
            batch = order[tf.gather(is_drawn, person_of_row)], sizes[is_drawn]
            fixed = tf.nest.map_structure(tf.stop_gradient, groups)
            sums = clipped_sum(row_loss, fixed, columns, *batch, self.clip, noise_ops.secret_seed())
            constraints.copy_marks(fixed, groups)
            sums = noise_ops.with_noise(sums, self.noise_multiplier * self.clip)
            pairs = zip(tf.nest.flatten(groups), sums, strict=True)
            value = tf.add_n([tf.reduce_sum(weight * total) for weight, total in pairs])
            value /= self.sampling_rate * self.people
            return value - tf.stop_gradient(value), statistics

        return noisy
