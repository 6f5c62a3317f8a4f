"""Variables in a compose file, and the files that list variables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(:?[-+?])?)")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(.*))""", re.MULTILINE
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "$": "$$"}


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for found in re.finditer(r"\$\{|\}", text[start:]):
        depth += -1 if found[0] == "}" else 1
        if depth == 0:
            return start + found.start()
    raise ValueError(f"a ${{ is not closed in {text[:200]!r}")


def _expand(text: str, variables: Mapping[str, str]) -> str:
    parts, position = [], 0
    while found := _REFERENCE.search(text, position):
        dollar, bare, name, operator = found.groups()
        parts.append(text[position : found.start()])
        position = found.end()
        if not name:
            parts.append(dollar or variables.get(bare, ""))
            continue
        end = _closing_brace(text, position)
        word, position = text[position:end], end + 1
        if word and not operator:
            raise ValueError(f"the reference to {name} is malformed")
        value = variables.get(name, "")
        is_set = bool(value) if operator and ":" in operator else name in variables
        kind = (operator or "").lstrip(":")
        if kind == "?" and not is_set:
            raise ValueError(f"the variable {name} is needed: {_expand(word, variables)}")
        takes_word = is_set if kind == "+" else kind == "-" and not is_set
        parts.append(_expand(word, variables) if takes_word else "" if kind == "+" else value)
    return "".join([*parts, text[position:]])


def interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables) for item in value]
    return _expand(value, variables) if isinstance(value, str) else value


def read_env_file(path: Path, variables: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for assignment in _ASSIGNMENT.finditer(path.read_text(encoding="utf-8-sig")):
        name, literal, quoted, plain = assignment.groups()
        if quoted is not None:
            plain = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), quoted)
        elif plain is not None:
            plain = re.split(r"[ \t]+#", plain)[0].strip()
        found[name] = literal if plain is None else _expand(plain, {**found, **variables})
    return found
