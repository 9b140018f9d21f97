"""Writes the plugin API's reference page from the code: `python -m epp.config.api_reference > docs/plugin-api.md`."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise

import epp
from epp import experimental
from epp.config import signatures
from epp.config.reference import table

_INTRODUCTION = """\
# Plugin API reference

Generated from the code by `make reference`. [Writing a plugin](writing-a-plugin.md) has examples.

Import each name from the module that its heading gives. What is in `epp.experimental`, or is marked experimental, may
gain members in a later release.
"""

CALL_ORDER = (
    *("Parser", "RequestHeaders", "Validator", "Preparer"),
    *("SaturationDetector", "UsageLimitPolicy", "OrderingPolicy", "FairnessPolicy"),
    *("Screener", "Admitter", "Steerer", "Prober", "ProfileHandler", "Filter", "Scorer", "Picker"),
    *("Bookkeeper", "Booked", "PreRequest", "ResponseHeaders", "ResponseStart", "ResponseChunk", "ResponseComplete"),
)
_VALUES = (
    *("Request", "Response", "Endpoint", "ServerMetrics", "Context", "Plugin", "SchedulingResult", "Usage", "Slot"),
    *("Placement", "Stage", "Outcome", "Health", "PrefixMatch", "Reject", "Answer", "NotNow"),
)


def render() -> str:
    public = [role.__name__ for role in signatures.ROLES if role.__name__ in (*epp.__all__, *experimental.__all__)]
    sections = {
        "Roles, in the order in which a request meets them": CALL_ORDER,
        "Roles beside the request path": sorted(set(public) - set(CALL_ORDER)),
        "Values": _VALUES,
    }
    lines = [_INTRODUCTION]
    for title, names in sections.items():
        lines += [f"## {title}\n", *(line for name in names for line in _describe(name))]
    return "\n".join(lines)


def _describe(name: str) -> Iterator[str]:
    module = epp if name in epp.__all__ else experimental
    kind = getattr(module, name)
    yield f"### {module.__name__}.{name}\n"
    if text := ast.get_docstring(_definition(kind)):
        yield f"{text}\n"
    own = [base for base in kind.__mro__ if base is kind or base.__module__ == "epp.api.headers"]
    if rows := [row for base in own for row in _members(_definition(base), name)]:
        yield from table(("Member", "Meaning"), rows)


def _definition(kind: type) -> ast.ClassDef:
    definition = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
    assert isinstance(definition, ast.ClassDef)
    return definition


def _members(definition: ast.ClassDef, class_name: str) -> Iterator[tuple[str, str]]:
    for node, following in pairwise([*definition.body, None]):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            is_constructor = node.name == "__init__" and class_name != "Plugin"
            shown, text = _signature(node, class_name if is_constructor else node.name), ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign | ast.Assign) and definition.name == class_name:
            is_described = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            shown, text = (
                _attribute(node),
                ast.literal_eval(ast.unparse(following)) if following and is_described else "",
            )
        else:
            continue
        if not shown.startswith("_"):
            yield f"`{shown}`", " ".join((text or "").split())


def _attribute(node: ast.AnnAssign | ast.Assign) -> str:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    return f"{ast.unparse(node.target)}: {ast.unparse(node.annotation).replace('_HealthFlag', 'bool')}"


def _signature(node: ast.FunctionDef | ast.AsyncFunctionDef, name: str) -> str:
    returns = ast.unparse(node.returns) if node.returns else "None"
    if any(ast.unparse(decorator) == "property" for decorator in node.decorator_list):
        return f"{name}: {returns}"
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
    call = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}({arguments})"
    return call if returns == "None" else f"{call} -> {returns}"


if __name__ == "__main__":
    print(render(), end="")
