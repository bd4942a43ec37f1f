"""Checks that what the user docs show keeps working. released.json lists it."""

import inspect
import json
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import prometheus_client
import pytest

import keras_models
import pipelines
import tff_algos
from pipelines.cli.commands import COMMANDS
from pipelines.cli.parser import build_parser
from pipelines.options.registry import METHODS
from tfx_artifacts.server.rest import Rest

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def parameters_of(target):
    """Lists each parameter's name, its kind, and whether it has a default."""
    return [
        [parameter.name, parameter.kind.name, parameter.default is not parameter.empty]
        for parameter in inspect.signature(pkgutil.resolve_name(target)).parameters.values()
    ]


def required(parameters):
    return {name for name, kind, has_default in parameters if not has_default and "VAR" not in kind}


@pytest.mark.parametrize("target", RELEASED["signatures"])
def test_a_call_that_fitted_a_released_signature_still_fits(target):
    old, new = RELEASED["signatures"][target], parameters_of(target)
    positional = [name for name, kind, _ in old if kind == "POSITIONAL_OR_KEYWORD"]
    assert [name for name, _, _ in new[: len(positional)]] == positional
    assert {(name, kind) for name, kind, _ in old} <= {(name, kind) for name, kind, _ in new}
    assert required(new) <= required(old)


@pytest.mark.parametrize("line", RELEASED["flags"])
def test_the_parser_still_takes_every_released_flag(line):
    command, *words = line.split()
    assert set(RELEASED["flags"][line].split()) - set(build_parser(command, words).flags) == set()


def test_every_released_method_and_route_is_still_there():
    service = SimpleNamespace(metrics=SimpleNamespace(registry=prometheus_client.REGISTRY))
    routes = Rest(service).application().router.routes()
    assert set(RELEASED["routes"]) <= {f"{r.method} {r.resource.canonical}" for r in routes}
    assert set(RELEASED["methods"]) <= set(METHODS)


def test_the_list_covers_every_command_method_and_public_name():
    assert set(COMMANDS) <= set(RELEASED["flags"])
    assert set(METHODS) <= set(RELEASED["methods"])
    listed = {target.partition(".")[0] for target in RELEASED["signatures"]}
    public = {
        f"{p.__name__}:{name}" for p in (keras_models, pipelines, tff_algos) for name in p.__all__
    }
    assert public - listed - {"pipelines:InputError"} == set()


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if command.show])
def test_the_function_that_prints_a_commands_result_exists(name):
    assert callable(pkgutil.resolve_name(f"pipelines.reports.{COMMANDS[name].show}"))
