import ast
import re
from types import SimpleNamespace

import pytest
from harness import ROOT

from tango_safeloader._util.patch import Patch

PACKAGE = ROOT / "tango_safeloader"


def matches_error_text(source):
    """Whether a function compares or searches an exception's text, by whatever spelling."""
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef):
            nodes = list(ast.walk(function))
            errors = {node.name for node in nodes if isinstance(node, ast.ExceptHandler)}
            errors |= {arg.arg for arg in function.args.args if is_exception(arg.annotation)}
            texts = set()
            for node in nodes:
                if isinstance(node, (ast.Assign, ast.NamedExpr)):
                    for target, value in assigned(node):
                        if is_text(value, errors, texts):
                            texts.add(ast.unparse(target))
            if any(
                is_matched(node, lambda x, at=(errors, texts): is_text(x, *at)) for node in nodes
            ):
                return True
    return False


def is_exception(annotation):
    return annotation and re.search(r"(Error|Exception)\b", ast.unparse(annotation))


def assigned(node):
    target = node.target if isinstance(node, ast.NamedExpr) else node.targets[0]
    if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
        return zip(target.elts, node.value.elts, strict=True)
    return [(target, node.value)]


def is_text(node, errors, texts):
    code, error = ast.unparse(node), f"({'|'.join(filter(None, errors)) or '(?!)'})"
    made = rf"(str|repr)\({error}\)|f'\{{{error}(!.)?\}}'|{error}\.(args\[|strerror|__str__)"
    return bool(re.match(made, code)) or re.match(r"\w*", code)[0] in texts


def is_matched(node, is_text):
    """Looking for a variable's text, so as not to repeat it in a message, is no matching."""
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        is_literal = [isinstance(getattr(side, "value", None), str) for side in sides]
        return any(map(is_text, sides)) and any(is_literal)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in ("startswith", "endswith", "find", "index", "count"):
            return is_text(node.func.value)
        return node.func.attr in ("search", "match", "fullmatch") and any(map(is_text, node.args))
    return False


@pytest.mark.parametrize(
    ("line", "is_found"),
    [
        ("return 'full' in str(e)", True),
        ("return 'full' not in repr(e).lower()", True),
        ("return f'{e}'.endswith('full')", True),
        ("return e.args[0] == 'full'", True),
        ("text, n = str(e), 1; return re.search('full', text)", True),
        ("return PATTERN.match(e.strerror)", True),
        ("raise ValueError(str(e))", False),
        ("return 'full' in str(path)", False),
    ],
)
def test_the_search_knows_each_spelling(line, is_found):
    caught = f"def f(path):\n try: g()\n except OSError as e: {line}"
    given = f"def f(path, e: OSError): {line}"
    assert matches_error_text(caught) == matches_error_text(given) == is_found


@pytest.mark.slow
def test_only_one_module_matches_the_text_of_errors():
    found = [path for path in PACKAGE.rglob("*.py") if matches_error_text(path.read_text("utf-8"))]
    assert [path.name for path in found] == ["library_errors.py"]


@pytest.fixture
def library():
    return SimpleNamespace(value="stock")


def test_a_patch_holds_until_its_last_user_has_finished(library):
    patch = Patch(library, "value", "ours over {}".format)
    with patch:
        with patch:
            assert library.value == "ours over stock"
        assert library.value == "ours over stock"
    assert library.value == "stock"


def test_undoing_keeps_what_others_set_before_and_meanwhile(library):
    patch = Patch(library, "value", "ours over {}".format)
    with patch:
        library.value = "theirs"
    assert library.value == "theirs"
    with pytest.raises(KeyError), patch:
        assert library.value == "ours over theirs"
        raise KeyError
    assert library.value == "theirs"


def test_a_dict_entry():
    table = {int: "stock"}
    with Patch(table, int, str.upper):
        assert table == {int: "STOCK"}
    assert table == {int: "stock"}


def test_an_attribute_that_was_inherited_or_absent_is_removed_again():
    class Base:
        value = "stock"

    class Child(Base):
        pass

    with Patch(Child, "value", str.upper), Patch(Child, "added", repr):
        assert (Base.value, Child.value, Child.added) == ("stock", "STOCK", "None")
    assert not vars(Child).keys() & {"value", "added"}
