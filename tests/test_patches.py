import re
from types import SimpleNamespace

import pytest
from harness import ROOT

from tango_safeloader._util.patch import Patch

PACKAGE = ROOT / "tango_safeloader"


def modules_with(pattern):
    return {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for path in PACKAGE.rglob("*.py")
        if re.search(pattern, path.read_text(encoding="utf-8"))
    }


def test_only_one_module_matches_the_text_of_errors():
    assert modules_with(r'" (not )?in str\(error\)|str\(error\)\.startswith') == {
        "_util.library_errors"
    }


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
