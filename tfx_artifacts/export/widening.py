"""Gives each column of a table its own input, in a SavedModel whose signatures take matrices.

TensorFlow takes milliseconds to trace, save and load each input of each signature. So signatures
are traced and saved with a matrix of numbers and one of categories. `widen` then edits the protos,
and puts one shared function in front of them all, which checks the columns and stacks them.
`narrow` takes that front off again, for a caller that stacks the columns itself.

A SavedModel describes each signature twice: in the graph that TF Serving runs, and as a function
for `tf.saved_model.load`. Both get the front.
"""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework import function_pb2, node_def_pb2
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.saved_model import fingerprinting_utils

from keras_models.preprocessing.columns import CATEGORIES, NUMBERS, Columns
from tfx_artifacts.export.signatures import check_shapes

# No input has two underscores within its name, and a function's name must end in a number.
_FRONT = "stack__columns_0"


def widen(folder: Path, columns: Columns) -> None:
    """Rewrites the SavedModel in `folder`, if it takes a table."""
    if not columns.groups:
        return
    file = folder / "saved_model.pb"
    model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta,) = model.meta_graphs
    front = _Front(columns)
    meta.graph_def.library.function.append(front.function)
    for name, saved in _signatures(meta.object_graph_def):
        _widen_graph(meta, name, front)
        _widen_function(meta, saved, front)
    for matrix, names in columns.groups.items():
        meta.collection_def[matrix].bytes_list.value.extend(map(str.encode, names))
    file.write_bytes(model.SerializeToString(deterministic=True))
    fingerprinting_utils.write_fingerprint(str(folder))


def narrow(meta: Any) -> dict[str, list[str]]:
    """Takes any front off a `MetaGraphDef`'s graph, and returns the columns of each matrix.

    A signature then takes each matrix at `matrix_tensor`, in place of those columns.
    """
    groups = {
        matrix: [name.decode() for name in meta.collection_def[matrix].bytes_list.value]
        for matrix in (NUMBERS, CATEGORIES)
        if matrix in meta.collection_def
    }
    if groups:
        # `widen` only appends, and begins with the front in both lists.
        nodes, functions = meta.graph_def.node, meta.graph_def.library.function
        del nodes[next(n for n, node in enumerate(nodes) if node.name.startswith(_FRONT)) :]
        del functions[[function.signature.name for function in functions].index(_FRONT) :]
        for node in nodes:
            if node.input and node.input[0].startswith(_FRONT):
                node.CopyFrom(_placeholder(node.name, _Input.of_node(node)))
    return groups


def matrix_tensor(signature: str, matrix: str) -> str:
    return f"{signature}_{matrix}:0"  # as `tf.saved_model.save` names it


class _Input(NamedTuple):
    dtype: int
    shape: Any  # a `TensorShapeProto`

    @classmethod
    def of_node(cls, identity: Any) -> "_Input":
        return cls(identity.attr["T"].type, identity.attr["_output_shapes"].list.shape[0])


class _Front:
    """Holds the function that takes every input of the rows, and returns the matrices."""

    def __init__(self, columns: Columns) -> None:
        self.matrices = list(columns.groups)
        # Tracing the columns one by one is what takes long. So the first of each matrix stands in
        # for all, and an op that would take them all takes it that many times.
        groups = [*([name] for name in columns.alone), *columns.groups.values()]
        specs = [columns.specs[names[0]] for names in groups]

        def stack(*stand_ins: tf.Tensor) -> list[tf.Tensor]:
            inputs = {n: one for names, one in zip(groups, stand_ins, strict=True) for n in names}
            with tf.control_dependencies([check_shapes(inputs)]):
                stacked = columns.stack(inputs)
            return [stacked[matrix] for matrix in self.matrices]

        traced = tf.function(stack, autograph=False).get_concrete_function(*specs)
        self.function = function_pb2.FunctionDef()
        self.function.CopyFrom(traced.function_def)
        self.function.signature.name = _FRONT
        self.inputs: dict[str, _Input] = {}
        for names, spec in zip(groups, specs, strict=True):
            kind = _Input(spec.dtype.as_datatype_enum, spec.shape.as_proto())
            self.inputs |= dict.fromkeys(names, kind)
        stand_ins, own = _replace_arguments(self.function, len(groups), self.inputs)
        stood_for = {s: [own[n] for n in names] for s, names in zip(stand_ins, groups, strict=True)}
        for node in self.function.node_def:
            turns = {stand_in: itertools.cycle(names) for stand_in, names in stood_for.items()}
            node.input[:] = [next(turns[name]) if name in turns else name for name in node.input]

        self._call = call = node_def_pb2.NodeDef(op="StatefulPartitionedCall")
        call.attr["f"].func.name = _FRONT
        call.attr["Tin"].list.type.extend(kind.dtype for kind in self.inputs.values())
        for spec in (columns.stacked_specs[matrix] for matrix in self.matrices):
            call.attr["Tout"].list.type.append(spec.dtype.as_datatype_enum)
            call.attr["_output_shapes"].list.shape.append(spec.shape.as_proto())

    def add_call(self, nodes: Any, name: str, tensors: Mapping[str, str]) -> None:
        """Appends a call of the function to `nodes`. `tensors` names the tensor of each input."""
        nodes.append(self._call)
        nodes[-1].name = name
        nodes[-1].input.extend(tensors[column] for column in self.inputs)


def _signatures(objects: Any) -> Iterator[tuple[str, Any]]:
    """Yields each signature's name and its `SavedBareConcreteFunction`."""
    (holder,) = (child for child in objects.nodes[0].children if child.local_name == "signatures")
    for child in objects.nodes[holder.node_id].children:
        yield child.local_name, objects.nodes[child.node_id].bare_concrete_function


def _widen_graph(meta: Any, signature: str, front: _Front) -> None:
    """Adds a placeholder for each column. Those of the matrices now pass on the front's outputs."""
    nodes, inputs = meta.graph_def.node, meta.signature_def[signature].inputs
    call, by_name = f"{_FRONT}/{signature}", {node.name: node for node in nodes}
    for place, matrix in enumerate(front.matrices):
        node = by_name[inputs[matrix].name.removesuffix(":0")]
        node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
        node.input.append(f"{call}:{place}")
        del node.attr["dtype"], node.attr["shape"], inputs[matrix]
    taken, added = set(by_name), []
    for column, kind in front.inputs.items():
        if column not in inputs:
            added.append(_placeholder(_new_name(f"{signature}_{column}", taken), kind))
            tensor = inputs[column]
            tensor.name, tensor.dtype = f"{added[-1].name}:0", kind.dtype
            tensor.tensor_shape.CopyFrom(kind.shape)
    front.add_call(nodes, call, {key: tensor.name for key, tensor in inputs.items()})
    nodes.extend(added)


def _placeholder(name: str, kind: _Input) -> Any:
    node = node_def_pb2.NodeDef(name=name, op="Placeholder")
    node.attr["dtype"].type = kind.dtype
    node.attr["shape"].shape.CopyFrom(kind.shape)
    return node


def _widen_function(meta: Any, saved: Any, front: _Front) -> None:
    """Gives Python a copy of the signature's function, which takes columns and calls the front."""
    functions, described = meta.graph_def.library.function, meta.object_graph_def.concrete_functions
    name, keywords = saved.concrete_function_name, list(saved.argument_keywords)
    functions.append(next(function for function in functions if function.signature.name == name))
    function = functions[-1]
    function.signature.name = saved.concrete_function_name = f"{name}_0"
    concrete = described[saved.concrete_function_name]
    concrete.CopyFrom(described[name])
    del described[name]

    specs = concrete.canonicalized_input_signature.tuple_value.values[1].dict_value.fields
    for matrix in front.matrices:
        del specs[matrix]
    for column, kind in front.inputs.items():
        spec = specs[column].tensor_spec_value
        spec.name, spec.dtype = column, kind.dtype
        spec.shape.CopyFrom(kind.shape)
    inputs = {  # Python passes them sorted by name
        key: _Input(specs[key].tensor_spec_value.dtype, specs[key].tensor_spec_value.shape)
        for key in sorted(specs)
    }
    saved.argument_keywords[:] = inputs
    saved.allowed_positional_arguments = int(len(inputs) == 1)  # a lone input needs no name
    fields = saved.function_spec.fullargspec.named_tuple_value.values
    (listed,) = (field.value.list_value.values for field in fields if field.key == "kwonlyargs")
    del listed[:]
    for key in inputs:
        listed.add(string_value=key)

    old, own = _replace_arguments(function, len(keywords), inputs)
    tensors = own | {m: f"{_FRONT}:output:{place}" for place, m in enumerate(front.matrices)}
    renamed = {argument: tensors[key] for argument, key in zip(old, keywords, strict=True)}
    for node in function.node_def:
        node.input[:] = [renamed.get(tensor, tensor) for tensor in node.input]
    front.add_call(function.node_def, _FRONT, own)
    function.signature.is_stateful = True


def _replace_arguments(
    function: Any, count: int, inputs: Mapping[str, _Input]
) -> tuple[list[str], dict[str, str]]:
    """Puts `inputs` in place of a function's first `count` arguments. The others are variables.

    Returns:
        The names of the arguments that are gone, and that of the argument for each input.
    """
    old = function_pb2.FunctionDef()
    old.CopyFrom(function)
    arguments, shapes = function.signature.input_arg, function.attr["_input_shapes"].list.shape
    del arguments[:], shapes[:]
    function.ClearField("arg_attr")
    kept = old.signature.input_arg[count:]
    taken = {item.name for item in (*kept, *old.signature.output_arg, *old.node_def)}
    names = {key: _new_name(key, taken) for key in inputs}
    for place, (key, kind) in enumerate(inputs.items()):
        arguments.add(name=names[key], type=kind.dtype)
        shapes.append(kind.shape)
        attributes = function.arg_attr[place].attr
        attributes["_user_specified_name"].s = key.encode()
        attributes["_output_shapes"].list.shape.append(kind.shape)
    arguments.extend(kept)
    shapes.extend(old.attr["_input_shapes"].list.shape[count:])
    for place in range(len(kept)):
        function.arg_attr[len(inputs) + place].CopyFrom(old.arg_attr[count + place])
    return [argument.name for argument in old.signature.input_arg[:count]], names


def _new_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
