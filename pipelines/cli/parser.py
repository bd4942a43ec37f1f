"""Parses the command line, whose flags are made from the option classes.

It imports TensorFlow only to find the options of a method that the command line names.
"""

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
from pipelines.options.option_files import read_config
from pipelines.options.registry import DEFAULT_METHOD, import_string, load_method
from pipelines.sites.kits import refuse_all_kits
from tfx_artifacts.export import saved_model
from tfx_artifacts.store import folders

_FOLDER_KINDS = {"data": "dataset", "run": "run", "model": "export"}  # by argument


class Parser(argparse.ArgumentParser):
    """Raises `InputError` for a mistake, and leaves flags that were not given out of its result."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    @property
    def flags(self) -> list[str]:
        return [flag for flag in self._option_string_actions if flag.startswith("--")]

    def add_options(self, options: type[Options], group: Any = None) -> None:
        """Adds a flag for each field of `options`, unless another class has already added it."""
        for field in dataclasses.fields(options):
            if (flag := f"--{field.name}") in self.flags:
                continue
            default = f" Default: {shown_default(field)}." if shown_default(field) else ""
            metavar = placeholder(field)
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
            help = field.metadata["help"].replace("%", "%%") + default
            (group or self).add_argument(flag, help=help, **kind)


def parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command's name, and the arguments for the function of that name."""
    split = words.index("--") if "--" in words else len(words)
    words, beam_options = [_with_underscores(word) for word in words[:split]], words[split + 1 :]
    if not words or words[0].startswith("-"):
        _print_help_or_version(words)
    name, words = check_choice("command", words[0], COMMANDS), words[1:]
    parser = build_parser(name, words)
    for word in words:
        if word.startswith("--"):
            check_choice("option", word.partition("=")[0], parser.flags)
    arguments = vars(parser.parse_args(words))
    if beam_options:
        if name != "partition":
            parser.error("only partition takes options after --")
        arguments["beam_options"] = beam_options
    settings = _read_settings(arguments.pop("config", None), arguments.pop("set", []))
    if reserved := settings.keys() & {"data", "out", "resume"}:
        raise InputError(
            f"{reserved.pop()} can't be set by --set or --config. Give it on the command line."
        )
    return name, {**settings, **arguments}


def build_parser(name: str, words: list[str]) -> Parser:
    """Returns a command's parser, with the options of the methods that its `words` name."""
    command = COMMANDS[name]
    parser = Parser(prog=f"fedweave {name}", description=command.help)
    for argument, settings in command.arguments.items():
        shown: dict[str, Any] = {} if argument.startswith("-") else {"metavar": argument.upper()}
        parser.add_argument(argument, **settings | shown)
    for options in command.options:
        parser.add_options(options)
    methods = _named_methods(parser.prog, words) if "--config" in parser.flags else []
    flags = {word.partition("=")[0] for word in words if word.startswith("--")}
    if name == "train" and not methods and flags - {*parser.flags}:
        methods = [DEFAULT_METHOD]  # only now, since loading it takes seconds
    for method_name in methods:
        method = load_method(method_name)
        presets = {f"--preset {preset} sets": values for preset, values in method.presets.items()}
        note = " ".join(
            f"{title}: {', '.join(f'--{flag} {value}' for flag, value in values.items())}."
            for title, values in {"It changes these defaults": method.defaults, **presets}.items()
            if values
        )
        group = parser.add_argument_group(f"options of {method_name}", note)
        parser.add_options(method.options_class, group)
    return parser


def require_folders(words: list[str]) -> None:
    """Refuses a wrong path among the first arguments, before TensorFlow takes seconds to load."""
    if not words or words[0] not in COMMANDS or {"-h", "--help"} & {*words}:
        return
    paths = [*map(Path, itertools.takewhile(lambda word: not word.startswith("-"), words[1:]))]
    names = [*COMMANDS[words[0]].arguments]
    if words[0] == "evaluate" and paths and (paths[1:] or saved_model.numbered(paths[0])):
        names[0] = "model"
    for argument, path in zip(names, paths, strict=False):
        # A folder of exports has no manifest of its own.
        plausible = path.exists() if argument == "model" else folders.kind_of(path)
        if argument in _FOLDER_KINDS and not plausible:
            refuse_all_kits(path)
            folders.read_manifest(path, _FOLDER_KINDS[argument])  # raises the right message


def placeholder(field: dataclasses.Field[Any]) -> str:
    """Returns what `--help` shows for a flag's value. For a switch that is empty."""
    kind = value_type(field)
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    return "|".join(choices) or {bool: "", int: "N", float: "X"}.get(kind, "TEXT")


def shown_default(field: dataclasses.Field[Any]) -> str:
    """Returns what `--help` shows as a flag's default, or an empty string if it shows none."""
    is_shown = placeholder(field) and field.default not in (None, ())
    return option_value(field.default) if is_shown else ""


def _print_help_or_version(words: list[str]) -> NoReturn:
    if words == ["--version"]:
        from importlib.metadata import version  # slow to import

        print("fedweave", version("fedweave"))
    elif words in ([], ["-h"], ["--help"]):
        parser = Parser(prog="fedweave", description="Federated learning for clients that differ.")
        parser.add_argument("--version", action="store_true", help="Print the version.")
        commands = parser.add_subparsers(title="commands", metavar="COMMAND")
        for name, command in COMMANDS.items():
            summary = command.help.split(". ")[0].rstrip(".") + "."
            commands.add_parser(name, help=summary.replace("%", "%%"))
        parser.print_help()
    else:
        raise InputError(f"Start with a command: {', '.join(COMMANDS)}.")
    raise SystemExit(0)


def _named_methods(prog: str, words: list[str]) -> list[str]:
    """Finds the methods that flags, the config file or the run in `--out` name.

    It checks their names and the model's, since loading a method imports TensorFlow.
    """
    parser = Parser(prog=prog, add_help=False)
    for flag in ("--method", "--methods", "--model", "--config", "--out"):
        parser.add_argument(flag, default=None)
    parser.add_argument("--set", action="append", default=[])
    flags = parser.parse_known_args(words)[0]
    if flags.model:
        check_name(flags.model)
    method = flags.method or _read_settings(flags.config, flags.set).get("method")
    if not method and flags.out and folders.kind_of(Path(flags.out)) == "run":
        method = folders.read_manifest(Path(flags.out), "run")["options"]["method"]
    compared = re.findall(r"(?:^|,)(?:[^:+=,]+:)?\s*([^+,\s]+)", flags.methods or "")
    names = list(dict.fromkeys(filter(None, [method, *compared])))
    for name in names:
        import_string(name)
    return names


def _read_settings(config: str | None, assignments: list[str]) -> dict[str, Any]:
    """Returns the options of `--config`, overridden by those of `--set`."""
    settings = read_config(config)
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as --set top_k=2, not {assignment!r}.")
        settings[name.strip().replace("-", "_")] = value.strip()
    return settings


def _with_underscores(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word
