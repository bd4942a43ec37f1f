"""`Round`: what a method says about its round. `process.py` makes the computation from it."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import Nested, size_in_bytes, take, view
from tff_algos.client.context import ClientContext
from tff_algos.client.stacked import StackedClients
from tff_algos.core.types import Client, Metrics, ServerState, client_spec, travelling_bytes, when
from tff_algos.rounds.query import select
from tff_algos.rounds.uploads import Upload


class ClientOutput(NamedTuple):
    """What one client's step returns.

    Attributes:
        uploads: A value for each name in the round's `uploads()`.
        loss: The mean training loss, for `metrics.csv`.
        steps: The number of local steps, for `metrics.csv`.
        state: The client's state for its next round, if the round has client state.
        bytes_down: Replaces the counted size of the download, if not all of it would travel.
        bytes_up: Replaces the counted size of the uploads.
    """

    uploads: dict[str, Nested]
    loss: Any
    steps: Any
    state: Nested = ()
    bytes_down: Any = ()
    bytes_up: Any = ()


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Says how many small clients may train in one call. The default suits any client step.

    Attributes:
        padded: Lets clients of different sizes share a block. The client step must then call
            `context.train` exactly once, outside any `tf.cond` or loop, read the client's rows
            only through that call, and take means over rows with `context.loss` or `unpadded`.
            If it computes one of its `extra_inputs`, clients train one at a time.
        pooled: Whether every upload is a `Mean` that is linear in the gradient. Clients that each
            take one step of SGD are then trained as one client with all their rows.
        step: Replaces the client step in a padded block. It takes what was sent and the clients,
            and returns a `ClientOutput` with a row for each client.
        variant_of: Takes a client's arguments as they were passed to the round, which may be
            handles, and tells clients of different variants apart without loading them.
        graphs: How many training loops a block's graph holds. Each takes seconds to trace.
        client_bytes: The size of the weights that a client trains. By default, of its uploads.
        networks: The networks that clients train, besides the round's `network`.
    """

    padded: bool = False
    pooled: bool = False
    step: Callable[[Any, StackedClients], ClientOutput] | None = None
    variant_of: Callable[..., Hashable] = lambda *_: None
    graphs: int = 1
    client_bytes: int | None = None
    networks: Sequence[Network] = ()


class Round(abc.ABC):
    """One round of a method: `send`, `client_step`, the declared `uploads`, and `server_step`.

    Each step is traced once as a TensorFlow graph, so use TensorFlow's ops, and `tf.equal` for
    `==`. The builder adds simulated faults, clipping, the check for NaN, metrics, traffic and
    blocks, and combines the uploads as the run's options ask.

    Attributes:
        network: The model, which gives the task and the spec of a client's rows.
        client_state_spec: The spec of what a client keeps between rounds, or () for nothing.
        variants: Into how many kinds `variant_of` sorts the clients.
    """

    network: Network
    client_state_spec: Nested = ()
    variants = 1

    def initial_model(self) -> Nested:
        """Returns the first `state.model`, as arrays. Evaluation and export read that field."""
        return self.network.get_weights()

    def initial_optimizer(self) -> Nested:
        """Returns the first `state.optimizer`, which holds whatever else the server keeps."""
        return ()

    def send(self, state: ServerState) -> Nested:
        """Returns what every client receives. By default that is the model."""
        return state.model

    @abc.abstractmethod
    def client_step(self, received: Any, client_state: Any, context: ClientContext) -> ClientOutput:
        """Trains on one client's rows.

        Args:
            received: What `send` returned.
            client_state: What this client's last step returned as its `state`.
            context: The client's rows, its seed and its training loop.

        Returns:
            The client's uploads, its mean loss and number of steps, and its new state.
        """

    @abc.abstractmethod
    def uploads(self) -> Mapping[str, Upload]:
        """Declares how each value that `client_step` uploads reaches the server."""

    @abc.abstractmethod
    def server_step(self, state: ServerState, totals: dict[str, Nested]) -> ServerState:
        """Updates the server. It is skipped if no client has sent a usable result.

        Args:
            state: The server's state before this round.
            totals: Each upload's aggregate over the clients, by name.

        Returns:
            `state` with a new `model` and `optimizer`, of the same shapes as before.
        """

    def metrics(self, totals: dict[str, Nested]) -> Metrics:
        """Returns the method's own scalars for `metrics.csv`."""
        return {}

    # Few methods need to change what follows.

    def member_spec(self) -> Client:
        """Returns the spec of a cohort member."""
        return client_spec(self.network)

    def variant_of(self, client: Client, client_state: Any) -> tf.Tensor:
        """Returns a client's kind, from 0 to `variants - 1`, without reading its rows.

        `client_step` is traced once for each kind, and finds it in `context.variant` as a Python
        integer. So clients may train models of different shapes.
        """
        return tf.constant(0)

    def blocks(self) -> Blocks | None:
        """Says how clients may train in blocks. None makes them always train one at a time.

        A round with variants needs `Blocks.variant_of`, since a block runs only one variant.
        """
        return Blocks() if self.variants == 1 else None

    def next_state(self, state: ServerState, totals: Any, has_updates: tf.Tensor) -> ServerState:
        """Takes the server's step, unless no client has sent a usable result."""
        new = self.server_step(state, totals)
        if not isinstance(new, ServerState):
            raise InputError("server_step must return the new state, as state._replace(...) does.")
        require_like(new.model, state.model, "The state.model of server_step")
        require_like(new.optimizer, state.optimizer, "The state.optimizer of server_step")
        return when(has_updates, new, state)

    def distribute(self, state: Any, cohort: Any, client_states: Any, send_all: bool) -> Any:
        """Gives each client its download, inside the federated computation.

        With `send_all`, every client must get the same, because the server may not learn what a
        client would choose, or because a block of clients chooses for itself.
        """
        send = tff.tensorflow.computation(lambda state: self.send(state))
        return tff.federated_broadcast(tff.federated_map(send, state))

    def keys_of(self, download: Any, client: Client) -> Nested:
        """Returns the keys that `receive` needs, which may depend on all of a client's rows."""
        return ()

    def receive(self, download: Any, keys: Nested) -> Any:
        """Turns a client's download into the `received` of `client_step`."""
        return download

    def download_bytes(self, received: Any) -> Any:
        """Returns the bytes that a client has downloaded. Frozen weights are not counted."""
        return travelling_bytes(received)


class Selected(NamedTuple):
    """What a client of a `SelectingRound` receives."""

    sent: Any  # what `send` returned
    keys: Any  # what `choose` returned
    rows: Any  # the rows of `offer` at those keys


class SelectingRound(Round):
    """A round in which each client downloads only some rows of a large stack, by its own choice.

    The server sees the choices. Under privacy or a secure sum it may not, so every client then
    downloads all rows.

    Attributes:
        offered_rows: How many rows `offer` returns.
        chosen_rows: How many keys `choose` returns. A key that is repeated travels once.
    """

    offered_rows: int
    chosen_rows: int

    @abc.abstractmethod
    def offer(self, state: ServerState) -> Nested:
        """Returns the stacked tensors from which clients choose rows."""

    @abc.abstractmethod
    def choose(self, sent: Any, client: Client) -> tf.Tensor:
        """Returns the int32 keys of the rows that this client wants."""

    def distribute(self, state: Any, cohort: Any, client_states: Any, send_all: bool) -> Any:
        sent = super().distribute(state, cohort, client_states, send_all)
        offered = tff.federated_map(tff.tensorflow.computation(lambda s: self.offer(s)), state)
        if send_all:
            return tff.federated_zip(Selected(sent, (), tff.federated_broadcast(offered)))
        choose = tff.tensorflow.computation(lambda sent, client: self._keys(sent, client))
        keys = tff.federated_map(choose, (sent, cohort))
        rows = select(keys, self.offered_rows, offered, tff.tensorflow.computation(view))
        return tff.federated_zip(Selected(sent, keys, rows))

    def keys_of(self, download: Selected, client: Client) -> tf.Tensor:
        has_chosen = tf.is_tensor(download.keys)
        return download.keys if has_chosen else self._keys(download.sent, client)

    def receive(self, download: Selected, keys: tf.Tensor) -> Selected:
        if isinstance(download.rows, tf.data.Dataset):
            rows = download.rows.batch(self.chosen_rows, drop_remainder=True).get_single_element()
        else:
            rows = take(download.rows, keys)
        return Selected(download.sent, keys, rows)

    def download_bytes(self, received: Selected) -> Any:
        same = tf.cast(tf.equal(received.keys[:, None], received.keys), tf.int64)
        is_first = tf.equal(tf.argmax(same, axis=1), tf.range(self.chosen_rows, dtype=tf.int64))
        row_bytes = size_in_bytes(received.rows) // self.chosen_rows
        return travelling_bytes(received.sent) + row_bytes * tf.math.count_nonzero(is_first)

    def _keys(self, sent: Any, client: Client) -> tf.Tensor:
        return tf.ensure_shape(self.choose(sent, client), [self.chosen_rows])


def require_like(new: Nested, old: Nested, what: str) -> None:
    """Raises `InputError` unless a step has returned state with the types and shapes it got."""
    after = [tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(new)]
    before = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tf.nest.flatten(old)]
    if len(after) != len(before) or not all(map(tf.TensorSpec.is_compatible_with, before, after)):
        got, wanted = ([f"{t.dtype.name}{t.shape}" for t in side] for side in (after, before))
        raise InputError(
            f"{what} holds {got}, but it began as {wanted}. Keep its types and shapes. "
            "They come from the model, initial_optimizer() and new_client_state()."
        )
