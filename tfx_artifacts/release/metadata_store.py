"""Keeps lineage in ML Metadata, under TFX's standard artifact types."""

import contextlib
import datetime
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_metadata as mlmd
from google.protobuf import text_format
from ml_metadata.proto import metadata_store_pb2

from keras_models.base.errors import InputError
from tfx_artifacts.release.lineage import Artifact, Lineage

pb: Any = metadata_store_pb2  # generated, so mypy sees nothing in it

# An artifact's role in a model's history, and its type as TFX declares it.
_TYPES = {
    "inputs": pb.ArtifactType(name="ExternalArtifact"),
    "dataset": pb.ArtifactType(
        name="Examples",
        base_type=pb.ArtifactType.DATASET,
        properties={"span": pb.INT, "version": pb.INT, "split_names": pb.STRING},
    ),
    "run": pb.ArtifactType(name="ModelRun"),
    "evaluation": pb.ArtifactType(name="ModelEvaluation"),
    "model": pb.ArtifactType(name="Model", base_type=pb.ArtifactType.MODEL),
    "blessing": pb.ArtifactType(name="ModelBlessing"),
    "pushed": pb.ArtifactType(name="PushedModel", base_type=pb.ArtifactType.MODEL),
}
_FIELDS = {int: "int_value", float: "double_value", str: "string_value"}
_JSON = "_json"  # ends the name of a property that is no number or text


class StoredLineage(Lineage):
    def __init__(self, store: mlmd.MetadataStore) -> None:
        self._store = store

    def record(
        self, stage: str, options: Mapping[str, Any], inputs: list[Artifact], output: Artifact
    ) -> None:
        if self._find(output):
            return
        execution = pb.Execution(
            type_id=self._store.put_execution_type(pb.ExecutionType(name=f"fedweave.{stage}")),
            last_known_state=pb.Execution.COMPLETE,
            custom_properties=_properties({"options": options}),
        )
        events = [
            (self._find(one) or self._new(one), _event(one, pb.Event.INPUT)) for one in inputs
        ]
        events.append((self._new(output), _event(output, pb.Event.OUTPUT)))
        self._store.put_execution(execution, events, contexts=[])

    def trace(self, artifact: Artifact) -> dict[str, dict[str, Any]]:
        found = self._find(artifact)
        traced, pending = {}, [(artifact.role, found)] if found else []
        while pending:
            role, node = pending.pop()
            when = datetime.datetime.fromtimestamp(
                node.create_time_since_epoch // 1000, datetime.UTC
            )
            traced[role] = {"path": node.uri, "recorded": when.isoformat(), **_facts(node)}
            events = self._store.get_events_by_artifact_ids([node.id])
            makers = [event.execution_id for event in events if event.type == pb.Event.OUTPUT]
            for execution in self._store.get_executions_by_id(makers):
                traced[role].update(_facts(execution))
                pending += self._inputs_of(execution)
        return traced

    def _inputs_of(self, execution: pb.Execution) -> list[tuple[str, pb.Artifact]]:
        return [
            (event.path.steps[0].key, self._store.get_artifacts_by_id([event.artifact_id])[0])
            for event in self._store.get_events_by_execution_ids([execution.id])
            if event.type == pb.Event.INPUT
        ]

    def _find(self, artifact: Artifact) -> pb.Artifact | None:
        kind = _TYPES[artifact.role].name
        return self._store.get_artifact_by_type_and_name(kind, artifact.identity)

    def _new(self, artifact: Artifact) -> pb.Artifact:
        return pb.Artifact(
            type_id=self._store.put_artifact_type(_TYPES[artifact.role], can_omit_fields=True),
            name=artifact.identity,
            uri=str(artifact.path.resolve()),
            state=pb.Artifact.LIVE,
            custom_properties=_properties(artifact.facts),
        )


@contextlib.contextmanager
def open_store(path: Path) -> Iterator[Lineage]:
    try:
        yield StoredLineage(mlmd.MetadataStore(_connection(path)))
    except (RuntimeError, mlmd.errors.StatusError, text_format.ParseError, UnicodeError) as error:
        reason = str(error).rpartition("executing query: ")[2].partition(" query:")[0][:200]
        raise InputError(
            f"Can't use the lineage store {path}: {reason}. Mend it, or pass another --metadata."
        ) from None


def _connection(path: Path) -> pb.ConnectionConfig:
    if path.suffix == ".pbtxt":
        return text_format.Parse(path.read_text("utf-8-sig"), pb.ConnectionConfig())
    # As a URI, so that a ? or % in the path stays a part of it.
    return pb.ConnectionConfig(sqlite={"filename_uri": path.resolve().as_uri()})


def _event(artifact: Artifact, kind: int) -> pb.Event:
    return pb.Event(type=kind, path={"steps": [{"key": artifact.role}, {"index": 0}]})


def _properties(facts: Mapping[str, Any]) -> dict[str, pb.Value]:
    properties = {}
    for name, value in facts.items():
        if type(value) not in _FIELDS:
            name, value = name + _JSON, json.dumps(value)
        properties[name] = pb.Value(**{_FIELDS[type(value)]: value})
    return properties


def _facts(node: pb.Artifact | pb.Execution) -> dict[str, Any]:
    facts = {}
    for name, held in sorted(node.custom_properties.items()):
        value = getattr(held, held.WhichOneof("value"))
        facts[name.removesuffix(_JSON)] = json.loads(value) if name.endswith(_JSON) else value
    return facts
