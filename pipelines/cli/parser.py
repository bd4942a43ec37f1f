"""The command line, made from the option classes. Imports no TensorFlow unless a method's own
options are asked for."""

import argparse
import dataclasses
import itertools
import re
import typing
from pathlib import Path
from typing import Any, NoReturn

from keras_models.architectures.names import check_name
from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import Options, option_value, value_type
from pipelines.cli.commands import COMMANDS
from pipelines.federation.kit import refuse_all_kits
from pipelines.options.registry import import_string, load_method
from pipelines.options.toml_file import read_config
from tfx_artifacts.store import folders

_FOLDER_KINDS = {"data": "dataset", "run": "run", "model": "export"}  # by argument


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command, and the arguments for the function of that name."""
    split = words.index("--") if "--" in words else len(words)
    words, beam_options = [_with_underscores(word) for word in words[:split]], words[split + 1 :]
    if not words or words[0].startswith("-"):
        _top_level(words)
    name, words = check_choice("command", words[0], COMMANDS), words[1:]
    parser = _parser_of(name)
    if "--config" in COMMANDS[name].arguments:
        _add_method_options(parser, words)
    for word in words:
        if word.startswith("--"):
            check_choice("option", word.partition("=")[0], _flags(parser))
    arguments = vars(parser.parse_args(words))
    if beam_options and name != "partition":
        parser.error("only partition takes options after --")
    if beam_options:
        arguments["beam_options"] = beam_options
    settings = {
        **read_config(arguments.pop("config", None)),
        **_assignments(arguments.pop("set", [])),
    }
    if reserved := settings.keys() & {"data", "out", "resume"}:
        raise InputError(f"{reserved.pop()} is no option to set. Give it on the command line.")
    return name, {**settings, **arguments}


def require_folders(words: list[str]) -> None:
    """Refuses a wrong path among the first arguments, before TensorFlow takes seconds to load."""
    if not words or words[0] not in COMMANDS or {"-h", "--help"} & {*words}:
        return
    given = itertools.takewhile(lambda word: not word.startswith("-"), words[1:])
    for argument, path in zip(COMMANDS[words[0]].arguments, map(Path, given), strict=False):
        # A folder of exports has no manifest of its own.
        found = path.exists() if argument == "model" else folders.kind_of(path)
        if argument in _FOLDER_KINDS and not found:
            refuse_all_kits(path)
            folders.read_manifest(path, _FOLDER_KINDS[argument])


def _top_level(words: list[str]) -> NoReturn:
    if words == ["--version"]:
        from importlib.metadata import version

        print("fedweave", version("fedweave"))
    elif words in ([], ["-h"], ["--help"]):
        parser = _Parser(prog="fedweave", description="Federated learning for clients that differ.")
        parser.add_argument("--version", action="store_true", help="Print the version.")
        commands = parser.add_subparsers(title="commands", metavar="COMMAND")
        for name, command in COMMANDS.items():
            summary = command.help.split(". ")[0].rstrip(".") + "."
            commands.add_parser(name, help=summary.replace("%", "%%"))
        parser.print_help()
    else:
        raise InputError(f"Start with a command: {', '.join(COMMANDS)}.")
    raise SystemExit(0)


def _parser_of(name: str) -> _Parser:
    command = COMMANDS[name]
    parser = _Parser(prog=f"fedweave {name}", description=command.help)
    for argument, settings in command.arguments.items():
        shown: dict[str, Any] = {} if argument.startswith("-") else {"metavar": argument.upper()}
        parser.add_argument(argument, **shown, **settings)
    for options in command.options:
        _add_options(parser, options)
    return parser


def _add_options(parser: Any, options: type[Options]) -> None:
    for field in dataclasses.fields(options):
        if f"--{field.name}" in _flags(parser):  # several methods may have it
            continue
        help = field.metadata["help"].replace("%", "%%")
        if not placeholder(field):
            parser.add_argument(f"--{field.name}", action="store_true", help=help)
            continue
        default = f" Default: {shown_default(field)}." if shown_default(field) else ""
        parser.add_argument(f"--{field.name}", metavar=placeholder(field), help=help + default)


def placeholder(field: dataclasses.Field[Any]) -> str:
    """Returns what `--help` shows for a flag's value. A switch has none."""
    kind = value_type(field)
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    return "|".join(choices) or {bool: "", int: "N", float: "X"}.get(kind, "TEXT")


def shown_default(field: dataclasses.Field[Any]) -> str:
    return (
        "" if field.default in (None, ()) or not placeholder(field) else option_value(field.default)
    )


def _add_method_options(parser: _Parser, words: list[str]) -> None:
    scout = _Parser(prog=parser.prog, add_help=False)
    for flag in ("--method", "--methods", "--model", "--config", "--out"):
        scout.add_argument(flag, default=None)
    scout.add_argument("--set", action="append", default=[])
    known = scout.parse_known_args(words)[0]
    if known.model:
        check_name(known.model)
    method = known.method or {**read_config(known.config), **_assignments(known.set)}.get("method")
    if not method and known.out and folders.kind_of(Path(known.out)) == "run":
        method = folders.read_manifest(Path(known.out), "run")["options"]["method"]
    listed = re.findall(r"(?:^|,)(?:[^:+=,]+:)?\s*([^+,\s]+)", known.methods or "")
    names = dict.fromkeys(filter(None, [method, *listed]))
    for name in names:  # all are checked before the first imports TensorFlow
        import_string(name)
    for name in names:
        found = load_method(name)
        notes = {f"--preset {preset} sets": own for preset, own in found.presets.items()}
        note = " ".join(
            f"{what}: {', '.join(f'--{flag} {value}' for flag, value in own.items())}."
            for what, own in {"It changes these defaults": found.defaults, **notes}.items()
            if own
        )
        _add_options(parser.add_argument_group(f"options of {name}", note), found.options_class)


def _flags(parser: _Parser) -> list[str]:
    return [flag for flag in parser._option_string_actions if flag.startswith("--")]


def _with_underscores(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def _assignments(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise InputError(f"--set takes NAME=VALUE, such as --set top_k=2, not {pair!r}.")
    split = (pair.partition("=") for pair in pairs)
    return {name.strip().replace("-", "_"): value.strip() for name, _, value in split}
