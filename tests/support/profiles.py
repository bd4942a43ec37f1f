"""What TensorFlow did during a call: XLA's compilations, and what went between devices."""

import collections
import contextlib

import pytest
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from tff_algos.runtime.engine import interpreter, tensors


def compilations(call, folder):
    with tf.profiler.experimental.Profile(str(folder)):
        call()
    (file,) = folder.rglob("*.xplane.pb")
    planes = xplane_pb2.XSpace.FromString(file.read_bytes()).planes
    events = ((plane, event) for plane in planes for line in plane.lines for event in line.events)
    names = [plane.event_metadata[event.metadata_id].name for plane, event in events]
    return names.count("CpuCompiler::RunBackend")


@contextlib.contextmanager
def graph_calls():
    """Yields a list of the graphs that the runtime calls, each with its inputs."""
    calls, usual = [], interpreter.Graph.__call__

    def noted(graph, argument):
        calls.append((graph._proto, tensors.flatten(argument)))
        return usual(graph, argument)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.Graph, "__call__", noted)
        yield calls


def crossings(proto, inputs):
    """Runs a graph again on two devices, and counts the floats that cross, by their number."""
    definition, metadata = tf.compat.v1.GraphDef(), tf.compat.v1.RunMetadata()
    proto.graph_def.Unpack(definition)
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
    names = interpreter._tensor_names
    feeds = dict(zip(names(proto.parameter), [tensor.numpy() for tensor in inputs], strict=True))
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        tf.graph_util.import_graph_def(definition, name="")
        tracing = tf.compat.v1.RunOptions(trace_level=1, output_partition_graphs=True)
        session.run(names(proto.result), feeds, tracing, metadata)
    sent = collections.Counter()
    nodes = (node for graph in metadata.partition_graphs for node in graph.node)
    sources = [
        n.input[0].partition(":") for n in nodes if n.op == "_Send" and n.attr["T"].type == 1
    ]
    wanted = collections.Counter((name, int(slot or 0)) for name, _, slot in sources)
    for node in (node for device in metadata.step_stats.dev_stats for node in device.node_stats):
        for output in node.output:
            size = tf.TensorShape(output.tensor_description.shape).num_elements()
            sent[size] += wanted[node.node_name, output.slot]
    return +sent


@contextlib.contextmanager
def graph_inputs():
    """Yields a list of the tensors that each graph is run on, as TensorFlow gets them."""
    inputs, usual = [], interpreter.Graph._functions

    def noting(graph):
        return [lambda given, f=f: inputs.append(given) or f(given) for f in usual(graph)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.Graph, "_functions", noting)
        yield inputs


def used_blocks(process):
    build = process.next.block_form.build
    return build.cache_info().currsize and build() is not None
