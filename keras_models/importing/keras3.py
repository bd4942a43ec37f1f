"""Rebuilds a model that Keras 3 saved from Keras 2's layers. What has no exact counterpart is
refused by name."""

import collections
import inspect
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import keras
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core.keras_compat import own_weights
from keras_models.core.topology import Symbolic
from keras_models.importing import keras_config

Json = dict[str, Any]
_OPS = {
    "Add": tf.math.add,
    "Subtract": tf.math.subtract,
    "Multiply": tf.math.multiply,
    "TrueDivide": tf.math.truediv,
    "NotEqual": tf.math.not_equal,
}
# Settings that only Keras 3 has, with the values at which it computes what Keras 2 does.
_NEUTRAL = {
    "data_format": "channels_last",
    "autocast": True,
    "use_cudnn": "auto",
    "value_range": [0, 255],
    "renorm_momentum": 0.99,
}
_ACTIVATIONS = {"silu": "swish"}
_DIFFERENT_ACTIVATIONS = ("hard_sigmoid",)  # its slope is 1/6 in Keras 3, and 1/5 in Keras 2
# The attributes that hold a layer's sublayers. Keras 3 stores their weights under these names.
_PARTS = ("cell", "layer", "forward_layer", "backward_layer")
_ATTENTION_PARTS = ("query_dense", "key_dense", "value_dense", "output_dense")


class Converter:
    """`origin` names the file in messages."""

    def __init__(self, origin: object) -> None:
        self._origin = origin
        # Each model's layers in Keras 3's order, with their class names there.
        self._layers: dict[int, list[tuple[str, keras.layers.Layer]]] = {}

    def build(self, entry: Json) -> Any:
        """Builds a model or a layer from its serialized form."""
        kind, config = entry["class_name"], entry["config"]
        if kind == "MultiHeadAttention":  # its `from_config` wants shapes that Keras 3 omits
            return keras.layers.MultiHeadAttention(**self._translated(entry)["config"])
        if kind not in ("Sequential", "Functional"):
            return keras_config.from_config(self._translated(entry), self._origin)
        entries = [one for one in config["layers"] if not _is_op(one)]
        layers = {one["config"]["name"]: self.build(one) for one in entries}
        if kind == "Sequential":
            model = keras.Sequential(list(layers.values()), config["name"])
        else:
            model = self._functional(config, layers)
        if not config.get("trainable", True):
            model.trainable = False
        kinds = (one["class_name"] for one in entries)
        self._layers[id(model)] = list(zip(kinds, layers.values(), strict=True))
        return model

    def weight_paths(self, layer: Any, path: str = "") -> Iterator[tuple[str, tf.Variable]]:
        """Yields each weight with its place in a `.keras` file's `model.weights.h5`."""
        for index, variable in enumerate(own_weights(layer)):
            yield f"{path}vars/{index}", variable
        counts: collections.Counter[str] = collections.Counter()
        for kind, one in self._layers.get(id(layer), ()):
            name = re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", kind))
            suffix = f"_{counts[kind]}" if counts[kind] else ""
            counts[kind] += 1
            yield from self.weight_paths(one, f"{path}layers/{name.lower()}{suffix}/")
        for part in (*_PARTS, *_ATTENTION_PARTS):
            one = getattr(layer, part if part in _PARTS else f"_{part}", None)
            if getattr(one, "built", False):
                yield from self.weight_paths(one, f"{path}{part}/")

    def _functional(self, config: Json, layers: dict[str, Any]) -> keras.Model:
        entries = {one["name"]: one for one in config["layers"]}
        done: dict[tuple[str, int], list[Symbolic]] = {}

        def tensor(name: str, node: int, index: int) -> Symbolic:
            entry = entries[name]
            if entry["class_name"] == "InputLayer":
                return layers[name].output
            nodes = entry["inbound_nodes"]
            # A nested model's calls count from 1.
            node = max(node - (entry["class_name"] == "Functional"), 0)
            if (name, node) not in done:
                function = layers.get(name) or _OPS.get(entry["class_name"])
                if function is None:
                    self._refuse(f"the op {entry['class_name']}")
                # Keras 3 overrules a stored `training`. Attention finds its masks by itself.
                kwargs = {
                    key: resolved(value)
                    for key, value in nodes[node]["kwargs"].items()
                    if key not in ("training", "query_mask", "value_mask", "key_mask")
                    and value is not None
                }
                outputs = function(*resolved(nodes[node]["args"]), **kwargs)
                done[name, node] = tf.nest.flatten(outputs)
            return done[name, node][index]

        def resolved(value: Any) -> Any:
            if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
                return tensor(*value["config"]["keras_history"])
            if isinstance(value, dict):
                self._refuse(f"an argument of type {value.get('class_name', 'dict')}")
            return [*map(resolved, value)] if isinstance(value, list) else value

        def ends(listed: Any) -> list[Symbolic]:
            listed = [*listed.values()] if isinstance(listed, dict) else listed
            return [tensor(*one) for one in ([listed] if isinstance(listed[0], str) else listed)]

        for name, entry in entries.items():  # in order, so that a deep model needs no recursion
            if len(entry["inbound_nodes"]) == 1 and name in layers:
                tensor(name, 0, 0)
        inputs, outputs = ends(config["input_layers"]), ends(config["output_layers"])
        return keras.Model(inputs, outputs if outputs[1:] else outputs[0], name=config["name"])

    def _translated(self, entry: Any) -> Any:
        """Turns a layer's config, or any value in it, into Keras 2's."""
        if not (isinstance(entry, dict) and "class_name" in entry):
            return entry
        kind, config = entry["class_name"], entry["config"]
        if kind.endswith("DTypePolicy"):
            return config.get("name")
        if kind == "__tuple__":
            return config["value"] if isinstance(config, dict) else config
        modules = (keras.layers, keras.regularizers, keras.constraints)
        module = next((one for one in modules if inspect.isclass(getattr(one, kind, None))), None)
        if module is None or not (entry.get("module") or "keras").startswith("keras"):
            self._refuse(f"a {kind}")
        renamed = {"batch_shape": "batch_input_shape"}
        renamed |= {"negative_slope": "alpha"} if kind == "LeakyReLU" else {}
        known = {"name", "trainable", "dtype", "batch_input_shape", "zero_output_for_mask"}
        for base in getattr(module, kind).__mro__:
            known |= set(inspect.signature(base.__init__).parameters)
        translated = {}
        for old, value in config.items():
            key = renamed.get(old, old)
            if key.endswith("_initializer") or value is None:  # the file has the weights
                continue
            if key.endswith("activation") and isinstance(value, str):
                if value in _DIFFERENT_ACTIVATIONS:
                    self._refuse(f"the activation {value}")
                value = _ACTIVATIONS.get(value, value)
            if key in known:
                translated[key] = self._translated(value)
            elif value is not False and value != _NEUTRAL.get(key):
                self._refuse(f"a {kind} with {key}={value!r}")
        name = module.__name__.rpartition(".")[2]
        return {"module": f"keras.{name}", "class_name": kind, "config": translated}

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"{self._origin} is from Keras 3 and has {what}, which can't be converted to Keras "
            f"2.14. {ADVICE}"
        )


ADVICE = (
    "To bring it over, run numpy.savez('w.npz', *model.get_weights()) under Keras 3. Then write a "
    "function that builds the same layers and calls model.set_weights with those arrays, and pass "
    "it as MODULE:FUNCTION."
)


def _is_op(entry: Json) -> bool:
    """An `.h5` file names no modules. There, the op `Add` has two arguments and the layer one."""
    calls = entry.get("inbound_nodes") or [{"args": ()}]
    binary = entry["class_name"] in _OPS and len(calls[0]["args"]) == 2
    return binary or (entry.get("module") or "").startswith("keras.src.ops")
