"""A command's arguments as a YAML file: reading `--config`, and writing down what a run was given."""

import json
import os
from itertools import permutations
from pathlib import Path
from typing import Any

import yaml
from typer import Context

from ..utils.errors import InputError, located

_NOT_STORED = ("config", "overwrite")
# A flag for one of each group cancels the file's values for the others.
_ALTERNATIVES = (("epochs", "max_steps"), ("eval_split", "eval_data"), ("schema", "choices", "fields"))


def read_config(context: Context, path: Path | None) -> Path | None:
    """Make the file's values the defaults of the other arguments, which then check them as they check flags."""
    if path is not None:
        with located(f"--config {path}"):
            context.default_map = _read(path.expanduser(), context.command.params)
    return path


def _read(path: Path, parameters: list[Any]) -> dict[str, Any]:
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"it cannot be read as YAML ({error}).") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError("it has no settings. Write a flag's name and its value on each line, as in `epochs: 2`.")
    known = {_name(flag): option for option in parameters for flag in (option.name, *option.opts)}
    del known["config"]
    values = {}
    for key, node in root.value:
        if (parameter := known.get(_name(str(key.value)))) is None:
            raise InputError(f"`{key.value}` is not a flag of this command. `--help` lists the flags.")
        if parameter.name in values:
            raise InputError(f"it sets `{parameter.name}` twice. Keep one.")
        with located(f"`{key.value}`"):
            values[parameter.name] = _value(node, parameter)
    return {name: value for name, value in values.items() if value is not None}


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_").lower()


def _value(node: yaml.Node, parameter: Any) -> Any:
    """Values stay text, as a flag's are: YAML would turn the prompt `no` into False, and the folder `007` into 7."""
    takes_several = parameter.multiple or parameter.nargs == -1
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else [node.value] if takes_several else node.value
    if isinstance(node, yaml.SequenceNode) and takes_several:
        return [_text(entry) for entry in node.value]
    if isinstance(node, yaml.SequenceNode) and parameter.name in ("choices", "fields"):
        return ",".join('"' + _text(entry).replace('"', '""') + '"' for entry in node.value)
    if isinstance(node, yaml.MappingNode) and parameter.name == "columns":
        return [f"{_text(role)}={name}" for role, names in node.value for name in _value(names, parameter) or [""]]
    if isinstance(node, yaml.MappingNode) and parameter.name == "processor_kwargs":
        try:
            return json.dumps(yaml.safe_load(yaml.serialize(node)))
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"it holds more than texts, numbers and lists ({error}).") from None
    return _text(node)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError("it has a list or a mapping where one value belongs. If that is text, put it in quotes.")
    return node.value


def overridden(context: Context) -> dict[str, Any]:
    """The default of each argument that the file sets but that a flag for its alternative cancels."""
    sources = {name: getattr(context.get_parameter_source(name), "name", None) for name in context.params}
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    pairs = (pair for group in _ALTERNATIVES for pair in permutations(group, 2))
    return {
        name: defaults[name]
        for name, other in pairs
        if (sources[name], sources[other]) == ("DEFAULT_MAP", "COMMANDLINE")
    }


def as_config(context: Context, values: dict[str, Any]) -> dict[str, Any]:
    """The arguments that have a value, in a form that means the same from any working directory."""
    from ..data.sources import absolute_name
    from ..loading.load import absolute
    from ..training.settings import absolute_task

    values = values | {"model": absolute(values["model"]), "data": list(map(absolute_name, values["data"]))}
    values |= {"eval_data": values["eval_data"] and absolute_name(values["eval_data"])}
    values["task"] = absolute_task(values["task"])
    names = [str(option.name) for option in context.command.params if option.name not in _NOT_STORED]
    plain = json.dumps(
        {name: values[name] for name in names}, default=lambda path: os.fspath(path.expanduser().resolve())
    )
    return {name: value for name, value in json.loads(plain).items() if value not in (None, [], {})}
