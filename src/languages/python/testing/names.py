"""Which of the names that tests use without defining them are under test, where a library has them too.

In `assert isclose(gcd(4, 6), 2)`, both are `math`'s, and the solution is to supply one of them. An assertion that
reaches nothing of the solution would test nothing, so each such assertion gives up its likeliest name.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

# Where tests find what they use without importing it. The first that has a name supplies it.
MODULES = """math collections itertools functools heapq bisect copy typing operator string datetime decimal fractions
    random statistics re""".split()
ALIASES = {"np": "numpy", "pd": "pandas", "numpy": "numpy", "pytest": "pytest"}
# Tests put these around answers, so they are under test only if nothing else is.
USUAL_HELPERS = """sqrt floor ceil fabs reduce chain islice copy deepcopy date datetime timedelta Decimal Fraction
    namedtuple deque defaultdict OrderedDict Counter isnan isinf isclose""".split()
if TYPE_CHECKING:
    Reach = dict[str, list[str]]


def variable(node: ast.AST) -> str | None:
    """`x` of `x`, `x.a` or `x[0]`; an attribute of `self` is a variable of its own."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Starred)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls"):
            return f".{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def in_order(node: ast.AST) -> Iterator[ast.AST]:
    nodes = [node]
    while nodes:
        yield (node := nodes.pop())
        nodes += [each for each in ast.iter_child_nodes(node) if type(each) is not ast.Constant][::-1]


def reached(node: ast.AST, reach: Reach) -> list[str]:
    """The names that its value is computed from."""
    names = [variable(each) for each in in_order(node) if isinstance(each, (ast.Name, ast.Attribute))]
    return list(dict.fromkeys(source for name in names if name for source in reach.get(name, [name])))


def assign(target: ast.AST, sources: list[str], reach: Reach) -> None:
    for each in target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]:
        if isinstance(each, (ast.Tuple, ast.List)):
            assign(each, sources, reach)
        elif name := variable(each):
            reach[name] = sources if isinstance(each, ast.Name) else [*reach.get(name, []), *sources]


def assertions(body: list[ast.stmt], reach: Reach, given: list[str]) -> Iterator[list[str]]:
    """What each assertion reaches. The arguments of a function that is no test reach `given`."""
    for statement in body:
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
            inner = dict(reach)
            if not statement.name.startswith("test"):
                inner.update({each.arg: given for each in statement.args.args if each.arg not in ("self", "cls")})
            yield from assertions(statement.body, inner, given)
            reach.update({name: sources for name, sources in inner.items() if name[0] == "."})
            reach[statement.name] = reach[f".{statement.name}"] = reached(statement, reach)
            continue
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(statement, ast.Assert):
            yield reached(statement.test, reach)
        elif isinstance(statement, ast.If) and any(isinstance(each, ast.Raise) for each in statement.body):
            yield reached(statement.test, reach)
        elif isinstance(statement, ast.With) and "aises" in ast.dump(statement.items[0].context_expr):
            yield reached(statement, reach)
        elif isinstance(call, ast.Call) and getattr(call.func, "attr", "").startswith("assert"):
            yield reached(call, reach)
        elif isinstance(call, ast.Call):
            # A call may change its arguments.
            sources = reached(call, reach)
            for name in filter(None, map(variable, [call.func, *call.args])):
                if name in reach:
                    reach[name] = sources
        elif isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and statement.value:
            sources = reached(statement if isinstance(statement, ast.AugAssign) else statement.value, reach)
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                assign(target, sources, reach)
        elif isinstance(statement, ast.For):
            assign(statement.target, reached(statement.iter, reach), reach)
        elif isinstance(statement, ast.With):
            for item in statement.items:
                assign(item.optional_vars or ast.Tuple([]), reached(statement, reach), reach)
        for block in "body", "orelse", "finalbody":
            yield from assertions(getattr(statement, block, []), reach, given)


def under_test(tree: ast.Module, certain: set[str], doubtful: list[str]) -> set[str]:
    """Those of `doubtful` that the solution must supply, beside `certain`."""
    chosen = set(certain)
    for sources in assertions(tree.body, {}, sorted(certain)):
        if chosen.isdisjoint(sources):
            chosen.update([name for name in sources if name in doubtful and name not in USUAL_HELPERS][:1])
    if not chosen:
        likeliest = sorted(doubtful, key=lambda name: USUAL_HELPERS.index(name) if name in USUAL_HELPERS else -1)
        chosen.update(likeliest[:1])
    return chosen - certain


def import_of(name: str, is_module: bool, attributes: set[str], standard: set[str]) -> str | None:
    """The statement that gives tests a library's `name`, of which they use these attributes."""
    if is_module and name in ALIASES:
        return f"import {ALIASES[name]} as {name}"
    if is_module and name in standard and name not in ("antigravity", "this"):
        if name != "datetime" or all(hasattr(__import__(name), each) for each in attributes):
            return f"import {name}"
    for module in map(__import__, MODULES):
        if name in getattr(module, "__all__", vars(module)):
            return f"from {module.__name__} import {name}"
    return None
