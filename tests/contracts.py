"""An import contract of our own, for `lint-imports`. Its built-in ones see only top-level names."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

NAMED_TUPLE = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name == "internal" or (name.startswith("_") and not name.endswith("_"))


def private_uses(source):
    """The line and the name of each private thing that a module takes from outside itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | NAMED_TUPLE
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            parts = ".".join(names).split(".")
            yield from ((node.lineno, part) for part in parts if is_private(part))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own = node.attr in own or getattr(node.value, "id", None) in ("self", "cls")
            if not is_own:
                yield node.lineno, node.attr


class PrivateApi(Contract):
    package, allowed = fields.StringField(), fields.StringField()

    def check(self, graph, verbose):
        paths = (x for x in Path(self.package).rglob("*.py") if not x.is_relative_to(self.allowed))
        found = [f"{x}:{line}: {name}" for x in paths for line, name in private_uses(x.read_text())]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
