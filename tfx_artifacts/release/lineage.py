"""Records what each stage read and wrote in ML Metadata, under TFX's standard artifact types."""

import contextlib
import dataclasses
import datetime
import importlib.util
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError

_MISSING = "ML Metadata is not installed (see Installing in the README)"
# An artifact's role in a model's history, and its type as TFX declares it.
_TYPES: dict[str, dict[str, Any]] = {
    "inputs": {"name": "ExternalArtifact"},
    "dataset": {
        "name": "Examples",
        "base_type": "DATASET",
        "properties": {"span": 1, "version": 1, "split_names": 3},  # 1 is INT, and 3 is STRING
    },
    "run": {"name": "ModelRun"},
    "evaluation": {"name": "ModelEvaluation"},
    "model": {"name": "Model", "base_type": "MODEL"},
    "blessing": {"name": "ModelBlessing"},
    "pushed": {"name": "PushedModel", "base_type": "MODEL"},
}
_FIELDS = {int: "int_value", float: "double_value", str: "string_value"}
_JSON = "_json"  # ends the name of a property that is neither a number nor text


@dataclasses.dataclass(frozen=True)
class Artifact:
    role: str
    identity: str  # made from its content, so that a folder may move and a path be used again
    path: Path
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Lineage:
    """A store of lineage. Where ML Metadata is not installed, it records nothing."""

    def __init__(self, store: Any = None, protos: Any = None) -> None:
        self._store, self._pb = store, protos

    def record(
        self, stage: str, options: Mapping[str, Any], inputs: list[Artifact], output: Artifact
    ) -> None:
        """Records one execution of a stage, unless its output has been recorded before."""
        if not self._store or self._find(output):
            return
        kind = self._pb.ExecutionType(name=f"fedweave.{stage}")
        execution = self._pb.Execution(
            type_id=self._store.put_execution_type(kind),
            last_known_state="COMPLETE",
            custom_properties=_properties({"options": options}),
        )
        events = [*(self._event(read, "INPUT") for read in inputs), self._event(output, "OUTPUT")]
        self._store.put_execution(execution, events, contexts=[])

    def trace(self, artifact: Artifact) -> dict[str, dict[str, Any]]:
        """Returns `artifact` and all that it was made from, by role, each with its `options`."""
        if not self._store:
            raise InputError(f"{_MISSING}, so lineage can't be read here.")
        node = self._find(artifact)
        traced, pending = {}, [(artifact.role, node)] if node else []
        while pending:
            role, node = pending.pop()
            seconds = node.create_time_since_epoch // 1000
            recorded = datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()
            traced[role] = {"path": node.uri, "recorded": recorded, **_facts(node)}
            events = self._store.get_events_by_artifact_ids([node.id])
            makers = [event.execution_id for event in events if event.type == event.OUTPUT]
            for execution in self._store.get_executions_by_id(makers):
                traced[role].update(_facts(execution))
                for event in self._store.get_events_by_execution_ids([execution.id]):
                    if event.type == event.INPUT:
                        (source,) = self._store.get_artifacts_by_id([event.artifact_id])
                        pending.append((event.path.steps[0].key, source))
        return traced

    def _find(self, artifact: Artifact) -> Any:
        kind = _TYPES[artifact.role]["name"]
        return self._store.get_artifact_by_type_and_name(kind, artifact.identity)

    def _event(self, artifact: Artifact, direction: str) -> tuple[Any, Any]:
        """Returns the artifact's node, which may be new, and the event that reads or writes it."""
        kind = self._pb.ArtifactType(**_TYPES[artifact.role])
        node = self._find(artifact) or self._pb.Artifact(
            type_id=self._store.put_artifact_type(kind, can_omit_fields=True),
            name=artifact.identity,
            uri=str(artifact.path.resolve()),
            state="LIVE",
            custom_properties=_properties(artifact.facts),
        )
        steps = [{"key": artifact.role}, {"index": 0}]
        return node, self._pb.Event(type=direction, path={"steps": steps})


@contextlib.contextmanager
def open_lineage(path: Path) -> Iterator[Lineage]:
    """Opens an SQLite file, or the store that a `ConnectionConfig` in a `.pbtxt` file names."""
    if not is_installed():
        yield Lineage()
        logging.getLogger("fedweave").warning("%s, so no lineage was recorded.", _MISSING)
        return
    import ml_metadata as mlmd
    from google.protobuf import text_format

    protos: Any = mlmd.proto.metadata_store_pb2
    try:
        if path.suffix == ".pbtxt":
            config = text_format.Parse(path.read_text("utf-8-sig"), protos.ConnectionConfig())
        else:  # as a URI, so that a ? or % in the path stays a part of it
            config = protos.ConnectionConfig(sqlite={"filename_uri": path.resolve().as_uri()})
        yield Lineage(mlmd.MetadataStore(config), protos)
    except (RuntimeError, mlmd.errors.StatusError, text_format.ParseError, UnicodeError) as error:
        reason = str(error).rpartition("executing query: ")[2].partition(" query:")[0][:200]
        raise InputError(
            f"Can't use the lineage store {path}: {reason}. Mend it, or pass another --metadata."
        ) from None


def is_installed() -> bool:
    return importlib.util.find_spec("ml_metadata") is not None


def _properties(facts: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    properties = {}
    for name, value in facts.items():
        if type(value) not in _FIELDS:
            name, value = name + _JSON, json.dumps(value)
        properties[name] = {_FIELDS[type(value)]: value}
    return properties


def _facts(node: Any) -> dict[str, Any]:
    facts = {}
    for name, held in sorted(node.custom_properties.items()):
        value = getattr(held, held.WhichOneof("value"))
        facts[name.removesuffix(_JSON)] = json.loads(value) if name.endswith(_JSON) else value
    return facts
