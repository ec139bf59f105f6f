"""Reads `key=value` words as people type them, and catches keys that are misspelt or unread."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ..runs.changes import flattened

# Every key in these groups is passed to a `_target_`, which refuses those it does not know.
_PASSED_ON = ("task", "model", "solver", "optimizer")
# A sweep sets these for its jobs.
_INTERNAL = ("scored", "tuned_steps")


def _parses(word: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([word])
    except HydraException:
        return False
    return True


def _as_text(value: str) -> str:
    value = value.strip()
    return value if _parses(f"key={value}") else QuotedString(value, Quote.single).with_quotes()


def quoted(word: str, is_multirun: bool) -> str:
    """`word`, with quotes around any name that Hydra's grammar would otherwise choke on."""
    key, equals, value = word.partition("=")
    if word.startswith("-") or not equals or _parses(word):
        return word
    if value.startswith("[") and value.endswith("]"):
        value = f"[{','.join(map(_as_text, value[1:-1].split(',')))}]"
    elif not value.startswith(("[", "{", "'", '"')):
        value = ",".join(map(_as_text, value.split(",") if is_multirun else [value]))
    return f"{key}={value}" if _parses(f"{key}={value}") else word


def with_groups(config: Mapping[str, Any]) -> list[str]:
    """Every dotted key of `config`, and those of the groups that hold them."""
    paths = [key.split(".") for key in flattened(config)]
    return sorted({".".join(path[:n]) for path in paths for n in range(1, len(path) + 1)})


def suggestion(key: str, known: Iterable[str]) -> str:
    known = [other for other in known if other != key]
    # `learning_rate` is a long way from `optimizer.learning_rate`, letter by letter.
    elsewhere = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
    nearest = difflib.get_close_matches(key, known, 1, 0.8) or elsewhere
    nearest = nearest or difflib.get_close_matches(key, known, 1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def unread_keys(unresolved: Mapping[str, Any], declared: Mapping[str, Any]) -> Iterator[str]:
    """Keys that no verb reads and no interpolation refers to. `declared` are the verb's own."""
    referred = re.findall(r"\$\{(?:[\w.]+:)?\.*([\w.]+)", str(unresolved))
    read = [*_PASSED_ON, *_INTERNAL, *flattened(declared), *referred]
    for key in flattened(unresolved):
        if not any(key == other or key.startswith(f"{other}.") for other in read):
            yield key
