"""Classifies attributes by name, for those whose value alone cannot distinguish a setting from state."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache

_PROCESS_LOCAL_NAME = re.compile(
    r"(.*_)?(logs?|out|outputs?|save|video|monitor|checkpoints?|ckpt|tensorboard|results?|tmp|temp|run|exp|experiment)"
    r"_?(dir|directory|folder|path|file|filename)"
    r"|_?(run_name|run_id|tensorboard_log|resume|render_mode|verbose|device)",
    re.IGNORECASE,
)
_NONDETERMINISTIC_NAME = re.compile(
    r"(.*_)?(random|rng|rand(n|int|perm)?|uuid\d|urandom|getpid|gethostname|mk[ds]temp|shuffle|sample|rvs)(_.*)?"
    r"|time|time_ns|perf_counter|monotonic|now|today"
)
_MUTATING_METHODS = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "pop", "remove", "clear"})


@cache
def is_process_local_name(name: str) -> bool:
    """Whether ``name`` is an output path or a similar option, which is neither compared nor restored."""
    return _PROCESS_LOCAL_NAME.fullmatch(name) is not None


@cache
def find_state_names(cls: type) -> frozenset[str]:
    """Return the attributes that may differ between two runs of one script, although neither run changes them.

    These are the attributes that the source of ``cls`` assigns after construction, as ``reset`` does, or from a random
    generator or the clock. Without source code there are none.
    """
    return frozenset().union(*(find_class_state_names(base) for base in cls.__mro__))


@cache
def find_class_state_names(cls: type) -> frozenset[str]:
    definitions = _parse_definitions(cls.__module__)
    if not isinstance(definition := definitions.get(cls.__name__), ast.ClassDef):
        return frozenset()
    methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    constructors = _find_callees({"__init__", "__post_init__"}, methods) - _find_callees({"reset", "step"}, methods)
    functions = {name: node for name, node in definitions.items() if isinstance(node, ast.FunctionDef)} | methods
    names: set[str] = set()
    for name, method in methods.items():
        if name in constructors:
            names |= _find_nondeterministic_targets(method.body, functions)
        elif not (name.lstrip("_").startswith("set") or _list_names(*method.decorator_list) & {"setter"}):
            names.update(_list_targets(method, includes_variables=False))
    class_statements = [node for node in definition.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    return frozenset(names | _find_nondeterministic_targets(class_statements, functions, includes_variables=True))


@cache
def _parse_definitions(module_name: str) -> dict[str, ast.ClassDef | ast.FunctionDef]:
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return {}
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    except KeyError, OSError, SyntaxError, TypeError:
        return {}
    classes = {node.name: node for node in _walk_statements(tree) if isinstance(node, ast.ClassDef)}
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)} | classes


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    for statement in getattr(node, "body", ()):
        yield statement
        yield from _walk_statements(statement)


def _list_names(*nodes: ast.AST) -> set[str]:
    named = (node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in named}


def _find_callees(names: set[str], functions: dict[str, ast.FunctionDef]) -> set[str]:
    """Return the functions in ``names``, and all that they refer to."""
    found: set[str] = set()
    while pending := names & functions.keys() - found:
        found |= pending
        names = _list_names(*(functions[name] for name in pending))
    return found


def _find_nondeterministic_targets(
    statements: Sequence[ast.stmt], functions: dict[str, ast.FunctionDef], *, includes_variables: bool = False
) -> set[str]:
    tainted: set[str] = set()
    targets: set[str] = set()
    for statement in statements:
        names = _list_names(statement) - {"__init__"}
        if isinstance(statement, ast.If | ast.For) and not _has_source(_list_names(_get_header(statement)), tainted):
            targets |= _find_nondeterministic_targets(statement.body + statement.orelse, functions)
            tainted |= targets
        elif _has_source(names | _list_names(*map(functions.__getitem__, _find_callees(names, functions))), tainted):
            tainted.update(_list_targets(statement, includes_variables=True))
            targets.update(_list_targets(statement, includes_variables=includes_variables))
    return targets


def _get_header(statement: ast.If | ast.For) -> ast.expr:
    return statement.test if isinstance(statement, ast.If) else statement.iter


def _has_source(names: set[str], tainted: set[str]) -> bool:
    return any(name in tainted or _NONDETERMINISTIC_NAME.fullmatch(name) or _is_output_name(name) for name in names)


def _is_output_name(name: str) -> bool:
    return is_process_local_name(name) and name not in ("device", "verbose", "render_mode")


def _list_targets(root: ast.AST, *, includes_variables: bool) -> Iterator[str]:
    """Yield the name that each assignment or mutating call writes to: ``b`` for ``a.b[0] = 1`` and ``a.b.add(1)``."""
    for node in ast.walk(root):
        if isinstance(node, ast.Attribute) and node.attr in _MUTATING_METHODS:
            target = node.value
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node
        else:
            continue
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute):
            yield target.attr
        elif includes_variables and isinstance(target, ast.Name):
            yield target.id
