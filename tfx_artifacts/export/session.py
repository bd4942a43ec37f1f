"""Runs an export's signatures on arrays, in a session as TF Serving does.

`tf.saved_model.load` would rebuild each function in Python, and each input of a wide table.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from keras_models.core.tensorflow_compat import repair_eager_mode
from keras_models.preprocessing.columns import stack
from tfx_artifacts.export import widening

Arrays = dict[str, np.ndarray]
Call = Callable[[Mapping[str, np.ndarray]], Arrays]
_TAGS = [tf.saved_model.SERVING]


class Session:
    """Holds one version's graph and weights, which are freed with it.

    Args:
        version: The SavedModel's folder.
        config: How TensorFlow runs it, by default as it runs everything else in this process.
        edit: Changes the `GraphDef` before it is loaded.

    Attributes:
        definitions: The `SignatureDef` of each signature.
    """

    def __init__(
        self,
        version: Path,
        config: config_pb2.ConfigProto | None = None,
        edit: Callable[[Any], None] | None = None,
    ) -> None:
        repair_eager_mode()
        loader = SavedModelLoader(str(version))
        meta = loader.get_meta_graph_def_from_tags(_TAGS)
        self.definitions, self._groups = dict(meta.signature_def), widening.narrow(meta)
        if edit:
            edit(meta.graph_def)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        saver, _ = loader.load_graph(self._session.graph, _TAGS)
        loader.restore_variables(self._session, saver)
        loader.run_init_ops(self._session, _TAGS)
        self._calls: dict[str, Call] = {}

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> Arrays:
        if signature not in self._calls:
            self._calls[signature] = self.prepare(signature)
        return self._calls[signature](inputs)

    def prepare(self, signature: str) -> Call:
        """Returns a function that runs the signature."""
        definition, groups = self.definitions[signature], self._groups
        alone = sorted(set(definition.inputs).difference(*groups.values()))
        feeds = {definition.inputs[name].name: name for name in alone}
        feeds |= {widening.matrix_tensor(signature, matrix): matrix for matrix in groups}
        graph, outputs = self._session.graph, sorted(definition.outputs)
        dtypes = {key: graph.get_tensor_by_name(n).dtype.as_numpy_dtype for n, key in feeds.items()}
        options = config_pb2.CallableOptions(
            feed=list(feeds), fetch=[definition.outputs[name].name for name in outputs]
        )
        call = self._session._make_callable_from_options(options)  # `run` adds 0.4 ms a call

        def run(inputs: Mapping[str, np.ndarray]) -> Arrays:
            stacked = stack(inputs, alone, groups)
            arrays = call(*(np.asarray(stacked[key], dtype) for key, dtype in dtypes.items()))
            return dict(zip(outputs, arrays, strict=True))

        return run
