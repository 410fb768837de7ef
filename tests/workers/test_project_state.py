"""The globals, class attributes and code of the user's own modules, as clean workers see them."""

import builtins
import functools
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import h5py
import pytest
from harness import CLEAN

from tango_safeloader import SafeDataLoader, UnpicklableError
from tango_safeloader._util.errors import InputError, WorkerError

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    shutil.copytree(PROGRAMS / "shop", tmp_path / "shop")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    importlib.import_module("shop.readers")
    yield sys.modules["shop"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


@pytest.fixture
def idioms(shop):
    if not hasattr(os, "fork"):
        pytest.skip("It has a value that is made for forks.")
    return importlib.import_module("shop.idioms")


def loader_of(dataset, **options):
    options = {"start_method": CLEAN, **options}
    return SafeDataLoader(dataset, num_workers=1, collate_fn=list, **options)


def read(shop, function, **options):
    [[item]] = loader_of(shop.readers.One(function), **options)
    return item


def edit(module, old, new):
    path = Path(module.__file__)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "way",
    [
        "own_global",
        "through_a_helper",
        "through_the_module",
        "imported_inside",
        "module_imported_inside",
        "imported_by_name",
        "computed_attribute",
        "computed_global",
        "from_the_registry",
        "decorated",
        "decorated_with_a_lock",
        "cached",
        "decorated_by_a_library",
        "as_a_default",
        "static_method",
        "class_method",
        "a_property",
        "a_cached_property",
    ],
)
@pytest.mark.slow
def test_each_epoch_has_the_present_value(shop, way):
    readers, settings = shop.readers, shop.settings
    loader = loader_of(readers.One(getattr(readers, way)))
    for value in (3, 4):
        readers.LEVEL = settings.SCALE = readers.Tools.size = settings.CONFIG["size"] = value
        assert list(loader) == [[value]]


@pytest.mark.slow
def test_under_spawn_too(shop):
    shop.settings.SCALE = 3
    assert read(shop, shop.readers.decorated, start_method="spawn") == 3


def test_a_module_that_the_dataset_holds(shop):
    shop.settings.SCALE = 3
    assert read(shop, functools.partial(lambda module: module.SCALE, shop.settings)) == 3


def test_the_collator_and_worker_init_fn_reach_state_too(shop):
    shop.settings.SCALE, shop.settings.OFFSET = 3, 4
    settings = shop.settings
    loader = SafeDataLoader(
        range(1),
        num_workers=1,
        start_method=CLEAN,
        worker_init_fn=lambda _: vars(sys).update(offset=settings.OFFSET),
        collate_fn=lambda _: (settings.SCALE, sys.offset),
    )
    assert list(loader) == [(3, 4)]


def test_replaced_functions_and_methods(shop):
    readers, settings = shop.readers, shop.settings
    original = settings.double
    for replacement, expected in [
        (abs, 1),
        (lambda value: 7, 7),
        (functools.wraps(original)(lambda value: original(value) + 1), 3),
        (functools.lru_cache(lambda value: 9), 9),
        (original, 2),
    ]:
        settings.double = replacement
        assert read(shop, readers.doubled) == expected
    readers.Tools.static = staticmethod(lambda: 5)
    assert read(shop, readers.static_method) == 5
    del readers.Sharper.size
    assert read(shop, readers.Sharper.of_the_class) == 1


def test_a_registry_filled_at_run_time(shop):
    settings = shop.settings
    settings.OFFSET = 8
    shop.readers.REGISTRY["level"] = lambda: settings.OFFSET
    assert read(shop, shop.readers.from_the_registry) == 8


def test_a_name_put_into_builtins(shop, monkeypatch):
    monkeypatch.setattr(builtins, "ARGUMENTS", {"size": 6}, raising=False)
    assert read(shop, lambda: ARGUMENTS["size"]) == 6  # noqa: F821


def test_state_is_there_before_setstate_runs(shop, tmp_path):
    (tmp_path / "text").write_text("found")
    shop.settings.ROOT = tmp_path
    assert list(loader_of(shop.readers.Reopening(None))) == [["found"]]


def test_identities_survive(shop):
    readers = shop.readers
    assert list(loader_of(readers.Sharing(readers.CONFIG))) == [[True]]
    assert read(shop, readers.markers) == [True] * 5


def test_functions_in_variables_share_their_globals_and_closures(shop):
    readers = shop.readers
    readers.add_one()
    assert read(shop, readers.after_connecting, worker_init_fn=readers.connect) == (50, 2)


def test_an_open_file_in_a_global(shop, rows_file):
    settings = shop.settings
    with h5py.File(rows_file) as settings.ANYTHING:
        assert read(shop, lambda: settings.ANYTHING["x"][5, 0]) == 5


def test_what_lies_beside_an_unpicklable_value_is_sent(shop):
    settings = shop.settings
    settings.GUARDED["size"], settings.GUARDED["inner"]["size"] = 2, 3
    shop.readers.STORE.size, settings.OFFSET = 4, 5
    with settings.LOCK:
        assert read(shop, shop.readers.guarded) == ((7, 2), (8, 3), (9, 4, 5))


def test_an_unpicklable_entry_that_the_code_never_names_holds_back_no_other(shop, idioms, tmp_path):
    with open(tmp_path / "log", "w") as log:
        idioms.OPTIONS.update(size=5, log_file=log)
        assert read(shop, lambda: idioms.OPTIONS["size"]) == 5


def test_half_of_a_set_up_is_not_sent(shop, idioms):
    assert idioms.connected() == 7
    assert read(shop, idioms.connected) == 7


@pytest.mark.parametrize("way", ["cached", "Single", "local"])
def test_an_object_that_a_function_keeps(shop, idioms, way):
    get = getattr(idioms, way)
    for get().size in (3, 4):
        assert read(shop, lambda: get().size) == get().size


def test_a_cached_generator_is_seeded_like_a_global_one(shop, idioms):
    generator = idioms.generator
    generator()
    dataset = shop.readers.One(lambda: generator().random())
    loader = loader_of(dataset)
    assert list(loader) != list(loader)
    assert list(loader_of(dataset, seed=1)) == list(
        SafeDataLoader(dataset, collate_fn=list, seed=1)
    )


def test_a_default_factory_reaches_state(shop, idioms):
    shop.settings.SCALE, record = 3, idioms.Record
    assert read(shop, lambda: record().size) == 3


def test_no_import_comes_after_the_variables_that_it_changes(shop, idioms):
    dataset = shop.readers.One(lambda: (idioms.PLUGINS, idioms.settings.SCALE))
    dataset.transform = importlib.import_module("shop.extra").Transform()
    shop.settings.SCALE = 5
    assert list(loader_of(dataset)) == [[(["extra"], 5)]]


def test_a_value_that_only_forks_can_share_is_refused(shop, idioms):
    with pytest.raises(InputError, match=r"EPOCH in shop.idioms .* get_context\(\)"):
        read(shop, lambda: idioms.EPOCH.value)


class FailsToLoad:
    def __reduce__(self):
        return int, ("no number",)


def test_a_value_that_cannot_be_sent_is_named_unless_the_import_makes_its_like(shop):
    settings, loader = shop.settings, loader_of(shop.readers.One(shop.readers.anything))
    settings.ANYTHING = [1]
    assert list(loader) == [[[1]]]
    settings.ANYTHING.append(n for n in [1])
    with pytest.raises(UnpicklableError, match=r"shop\.settings\.ANYTHING is a list .* NoneType"):
        list(loader)
    settings.ANYTHING.pop()
    assert list(loader) == [[[1]]]
    settings.ANYTHING = FailsToLoad()
    with pytest.raises(UnpicklableError, match="ANYTHING is a FailsToLoad"):
        list(loader)


def test_an_entry_that_cannot_be_sent_is_named_if_the_code_uses_it(shop, idioms, tmp_path):
    with open(tmp_path / "log", "w") as log:
        idioms.OPTIONS.update(size=5, log_file=log)
        with pytest.raises(UnpicklableError, match=r"OPTIONS\['log_file'\] is a TextIOWrapper"):
            read(shop, lambda: (idioms.OPTIONS["size"], idioms.OPTIONS.get("log_file")))


@pytest.mark.filterwarnings("error::tango_safeloader._util.errors.SafeLoaderWarning")
def test_what_only_the_constructor_or_nothing_reads_is_never_pickled(shop):
    class Model:
        def __reduce__(self):
            pickled.append(self)
            return int, ()

    pickled = []
    shop.settings.MODEL = shop.readers.MODEL = Model()
    assert read(shop, shop.readers.through_the_module) == 1
    assert not pickled
    one = shop.readers.One
    assert read(shop, lambda: one(None).model_name) == "0"


@pytest.mark.parametrize("new", ["20 * value", "(unfinished", "2 * value\n\n\nraise SystemExit"])
def test_a_file_edited_between_epochs_changes_nothing(shop, new):
    loader = loader_of(shop.readers.One(shop.readers.doubled))
    assert list(loader) == [[2]]
    edit(shop.settings, "2 * value", new)
    assert list(loader) == [[2]]


def test_a_file_edited_before_any_loader_is_named_until_it_is_reloaded(shop):
    edit(shop.settings, "2 * value", "20 * value")
    with pytest.raises(WorkerError, match=r"settings\.py has changed(.|\n)*double\(\)"):
        read(shop, shop.readers.doubled)
    importlib.reload(shop.settings)
    assert read(shop, shop.readers.doubled) == 20


def test_a_class_with_properties_that_setattr_would_not_replace(shop):
    assert read(shop, shop.readers.Disguised()) == 1


def test_included_modules_and_state_reach_workers_and_ranks(project):
    shutil.copytree(PROGRAMS / "shop", project.folder / "shop")
    for name in ("second.py", "first.py"):
        project.add("plugin.py").rename(project.folder / name)
    project.add("state_steps.py")
    config = project.config(read={"type": "set_up_and_read"})
    project.tango(config, "-w", "memory://", "-i", "first.py", "-i", "second", "-i", "state_steps")
    for reader in ("step", 0):
        seen = json.loads((project.folder / f"{reader}.json").read_text())
        assert seen == [["first", "second"], 3, "raise", True]
