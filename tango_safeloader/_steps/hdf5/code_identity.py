"""What a step id should know of a function. Tango knows only its name, which all lambdas share."""

import functools
import types
from typing import Any

from tango_safeloader._util import object_graph


def code_identity(obj: Any, within: tuple[int, ...] = ()) -> Any:
    """``obj``, with each unnamed function in it replaced by its code and the values it uses."""
    if id(obj) in within:
        return "itself"
    inner = functools.partial(code_identity, within=(*within, id(obj)))
    if type(obj) is types.FunctionType and "<" in obj.__qualname__:
        return inner(obj.__code__), [inner(value) for _, value in object_graph.members(obj)]
    if type(obj) is functools.partial:
        return inner((obj.func, obj.args, obj.keywords))
    if type(obj) is types.CodeType:
        return repr((obj.co_code, obj.co_names, inner(obj.co_consts)))
    if type(obj) is types.ModuleType:
        return obj.__name__
    if type(obj) in (set, frozenset):  # Their order differs from process to process.
        return sorted(map(repr, obj))
    if type(obj) is dict:
        return inner(list(obj.items()))
    return list(map(inner, obj)) if type(obj) in (list, tuple) else obj
