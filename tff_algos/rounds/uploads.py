"""The ways in which a client's value may reach the server.

A round or a query declares one of these for each value that its clients return. A real site
sends nothing else. It adds up its own clients first, and its gate then decides what leaves.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested, size_in_bytes
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.mean import StackFactory, WeightedFactory
from tff_algos.aggregators.top_k import PADDING, ExpertUpdates
from tff_algos.runtime import Declaration, Route, Screen, declare


@dataclasses.dataclass(frozen=True, kw_only=True)
class Upload:
    """The base of the declarations. Its methods are called by the round builder.

    Attributes:
        leaves_site: Set it to False for a value that only a simulation may deliver, such as a
            score for each row. A real site sends zeros, or empty arrays, in its place.
        is_score: Marks a score, and any sum from which scores are made. A site that shows its own
            scores does not hide another site's in such a sum, since they could be subtracted.
        is_noisy: Says that the client adds the noise of differential privacy to the value.
        is_statistic: Marks a round's value that describes the rows, such as class counts. A site
            treats all others as changes to weights, and blurs the single rows in them.
        screen: For a query's value that has cells, such as one for each class. At a real site it
            adds up the clients, and takes out the cells that have too few people. For that, the
            client's step may also return any tensors as `usage`, which never leave.
    """

    route: ClassVar[Route]
    leaves_site: bool = True
    is_score: bool = False
    is_noisy: bool = False
    is_statistic: bool = False
    screen: Screen | None = None

    def declare(self, name: str, value: tff.Value, **checks: Any) -> tff.Value:
        """Marks `value` as this upload, inside a federated computation."""
        marks = self.leaves_site, self.is_score, self.is_noisy, self.is_statistic
        return declare(value, dataclasses.replace(Declaration(name, self.route, *marks), **checks))

    def aggregator(self, aggregation: Aggregation) -> WeightedFactory | None:
        """Returns what combines the clients' `(value, weight)` pairs, or None for a plain sum."""
        return None

    def is_averaged(self, aggregation: Aggregation) -> bool:
        """Says whether the server needs only a weighted mean, and no client's own value."""
        return False

    def from_client(self, value: Nested, examples: tf.Tensor) -> Nested:
        """Returns what a client with that many `examples` gives to the aggregator."""
        return value

    def from_block(self, values: Nested, examples: tf.Tensor) -> Nested:
        """Returns what a block gives to the aggregator, from a row for each of its clients."""
        return values

    def size(self, value: Nested, aggregation: Aggregation) -> Any:
        """Returns the bytes that one client's value counts as. Integers are not counted."""
        return size_in_bytes(floats_in(value))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sum(Upload):
    """The server gets the sum over the clients. Real sites mask their terms."""

    route = Route.SUMMED

    def from_block(self, values: Nested, examples: tf.Tensor) -> Nested:
        return tf.nest.map_structure(lambda rows: tf.reduce_sum(rows, axis=0), values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mean(Upload):
    """The server gets the mean of the clients' float tensors. Only a round may use it.

    The run's options decide how: with a secure sum, noise, compression or a robust rule.

    Attributes:
        by_examples: Whether clients count by their number of examples, or else equally.
        factory: A `tff.aggregators` factory that replaces the mean. It rules out those options.
    """

    route = Route.SUMMED
    by_examples: bool = True
    factory: WeightedFactory | None = None

    def aggregator(self, aggregation: Aggregation) -> WeightedFactory:
        return self.factory or aggregation.mean()

    def is_averaged(self, aggregation: Aggregation) -> bool:
        return not self.factory and aggregation.options.aggregation == "mean"

    def from_client(self, value: Nested, examples: tf.Tensor) -> Nested:
        return value, self.weight(examples)

    def from_block(self, values: Nested, examples: tf.Tensor) -> Nested:
        weights = self.weight(examples)
        total = tf.reduce_sum(weights)
        shares = tf.math.divide_no_nan(weights, total)[None]

        def mean(rows: tf.Tensor) -> tf.Tensor:
            table = tf.reshape(rows, [tf.size(weights), rows.shape[1:].num_elements()])
            return tf.reshape(tf.cast(shares, rows.dtype) @ table, rows.shape[1:])

        return tf.nest.map_structure(mean, values), total

    def size(self, value: Nested, aggregation: Aggregation) -> Any:
        return aggregation.upload_bytes(floats_in(value))

    def weight(self, examples: tf.Tensor) -> tf.Tensor:
        return examples if self.by_examples else tf.sign(examples)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeanByKey(Mean):
    """A client gives `ExpertUpdates`, and each row is averaged over the clients that sent its key.

    Attributes:
        keys: How many keys there are.
        per_client: The most rows that one client may send.
    """

    keys: int
    per_client: int

    def declare(self, name: str, value: tff.Value, **checks: Any) -> tff.Value:
        return super().declare(name, value, max_keys=self.per_client, **checks)

    def aggregator(self, aggregation: Aggregation) -> WeightedFactory:
        return self.factory or aggregation.expert_mean(self.keys)

    def from_client(self, value: ExpertUpdates, examples: tf.Tensor) -> Nested:
        keys = tf.where(examples > 0, value.keys, PADDING)
        return value._replace(keys=keys), self.weight(examples)

    def from_block(self, values: ExpertUpdates, examples: tf.Tensor) -> Nested:
        rows = tf.nest.map_structure(
            lambda stack: tf.reshape(stack, [-1, *stack.shape[2:]]), values
        )
        return rows, tf.repeat(self.weight(examples), values.keys.shape[1])

    def size(self, value: ExpertUpdates, aggregation: Aggregation) -> Any:
        """Counts the rows that are not padding. Any other sum than the plain one takes all keys."""
        shapes = [rows.shape[1:] for rows in floats_in(value.values)]
        if self.factory or aggregation.hides_clients or aggregation.options.compress_bits:
            all_rows = [tf.TensorSpec([self.keys, *shape]) for shape in shapes]
            return aggregation.upload_bytes(all_rows, stacked=True)
        row_bytes = size_in_bytes([*map(tf.TensorSpec, shapes)])
        return row_bytes * tf.math.count_nonzero(value.keys >= 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerClient(Upload):
    """The server sees each client's value, so no secure sum or noise can protect it.

    A real site sends the mean of its clients' floats and the sum of their integers, and only if
    enough people are behind them.

    A query returns a list, with None for a client that is missing or withholds the value. A round's
    `server_step` gets the values stacked, with a row for each client that has examples and sent a
    finite result. The rows need not be in the cohort's order, but all uploads have the same order.
    """

    route = Route.PER_CLIENT

    def aggregator(self, aggregation: Aggregation) -> WeightedFactory:
        return StackFactory()

    def from_client(self, value: Nested, examples: tf.Tensor) -> Nested:
        return tf.nest.map_structure(lambda tensor: tensor[None], (value, examples))

    def from_block(self, values: Nested, examples: tf.Tensor) -> Nested:
        return values, examples


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kept(Upload):
    """The value is the client's new state. A real site stores it, and sends only its checksum."""

    route = Route.KEPT


def floats_in(structure: Nested) -> list[Any]:
    """Lists the float tensors, or the specs of float tensors, in a structure."""
    return [tensor for tensor in tf.nest.flatten(structure) if tensor.dtype.is_floating]


def map_floats(function: Callable[[tf.Tensor], tf.Tensor], structure: Nested) -> Nested:
    """Applies `function` to a structure's float tensors, and leaves its keys and counts alone."""
    return tf.nest.map_structure(
        lambda tensor: function(tensor) if tensor.dtype.is_floating else tensor, structure
    )
