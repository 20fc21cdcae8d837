"""Reading a YAML (or JSON) file of settings."""

import re
from typing import Any

import yaml

from tokenmill.config.files import StrPath, read_text
from tokenmill.errors import FileError


class _Loader(yaml.SafeLoader):
    """Mends the places where PyYAML reads something other than what was meant."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if seen.setdefault(key.value, value).value != value.value:  # else the last would win
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


# By YAML 1.1, 0128 is octal and 1e6 is a string.
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: StrPath) -> dict[Any, Any]:
    """The mapping that a file holds. An empty file holds an empty one."""
    text = read_text(path)
    try:
        documents = [item for item in yaml.load_all(text, _Loader) if item is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FileError(_describe(error, path, text)) from None
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise FileError(f"{path} must hold one mapping, with lines such as 'max_model_len: 4096'")
    return documents[0] if documents else {}


def _describe(error: Exception, path: StrPath, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path}: not valid YAML: {str(error).splitlines()[0]}"
    message = f"{path}, line {error.problem_mark.line + 1}: not valid YAML: {error.problem}"
    for lookalike, name in (("\t", "tab"), ("\xa0", "no-break space")):
        if lookalike in text:
            line = text.count("\n", 0, text.index(lookalike)) + 1
            return f"{message} (line {line} has a {name}; YAML needs plain spaces)"
    return message
