"""The settings of the process and of libraries, as each epoch's clean workers have them."""

import csv
import decimal
import importlib
import logging
import os
import sys
import time
import warnings

import h5py
import numpy as np
import pytest
import torch
import toy
from harness import CLEAN

from tango_safeloader import SafeDataLoader

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def loader_of(function, **options):
    dataset = toy.Calls(lambda _: function(), 1)
    options.setdefault("start_method", CLEAN)
    return SafeDataLoader(dataset, num_workers=1, collate_fn=list, **options)


def umask():
    os.umask(mask := os.umask(0))
    return mask


def set_zone(name):
    os.environ.pop("TZ", None) if name is None else os.environ.update(TZ=name)
    time.tzset()


def limit_of(name):
    def read():
        import resource

        return resource.getrlimit(getattr(resource, name))

    def write(soft):
        import resource

        resource.setrlimit(getattr(resource, name), (soft, read()[1]))

    return lambda: read()[0], write


SETTINGS = {
    "umask": pytest.param(lambda: umask(), os.umask, (0o077, 0o002), marks=posix),
    "open files": pytest.param(*limit_of("RLIMIT_NOFILE"), (900, 1000), marks=posix),
    "file size": pytest.param(*limit_of("RLIMIT_FSIZE"), (1 << 40, 1 << 41), marks=posix),
    "numpy": (
        lambda: np.geterr()["divide"],
        lambda how: np.seterr(divide=how),
        ("raise", "ignore"),
    ),
    "h5py": (
        lambda: h5py.get_config().complex_names,
        lambda names: setattr(h5py.get_config(), "complex_names", names),
        (("re", "im"), ("x", "y")),
    ),
    "csv": (lambda: csv.field_size_limit(), csv.field_size_limit, (5, 10**9)),
    "decimal": (
        lambda: decimal.getcontext().prec,
        lambda digits: setattr(decimal.getcontext(), "prec", digits),
        (5, 50),
    ),
    "gradients": (lambda: torch.is_grad_enabled(), torch.set_grad_enabled, (False, True)),
}


@pytest.mark.parametrize(("read", "write", "values"), SETTINGS.values(), ids=SETTINGS)
@pytest.mark.slow
def test_a_setting_changed_between_epochs(read, write, values):
    loader, before = loader_of(read), read()
    try:
        for value in values:
            write(value)
            assert list(loader) == [[value]]
    finally:
        write(before)


def test_pandas_options_are_sent_without_a_warning():
    pandas = pytest.importorskip("pandas")
    loader = loader_of(lambda: pandas.options.mode.string_storage)
    with pandas.option_context("mode.string_storage", "python"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*option is deprecated")
        assert list(loader) == [["python"]]


def test_a_folder_of_hdf5_filters(tmp_path):
    h5py.h5pl.append(folder := os.fsencode(tmp_path))
    try:
        assert list(loader_of(lambda: h5py.h5pl.get(h5py.h5pl.size() - 1))) == [[folder]]
    finally:
        h5py.h5pl.remove(h5py.h5pl.size() - 1)


@posix
def test_the_time_zone():
    loader, before = loader_of(lambda: time.localtime(0).tm_hour), os.environ.get("TZ")
    try:
        for zone, hour in (("AAA-9", 9), ("AAA-2", 2)):
            set_zone(zone)
            assert list(loader) == [[hour]]
    finally:
        set_zone(before)


def test_warning_filters_decide_whether_a_warning_raises():
    def raises(category):
        try:
            warnings.warn("odd row", category, stacklevel=1)
        except category:
            return True
        return False

    class Local(UserWarning):
        pass

    loader = loader_of(lambda: (raises(UserWarning), raises(Local)))
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "odd", Local)
    assert list(loader) == [[(False, True)]]
    warnings.filterwarnings("error", "odd r")
    assert list(loader) == [[(True, True)]]


def test_switches_of_a_library_that_the_worker_imports_only_later(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(pytest.importorskip("PIL.Image"), "MAX_IMAGE_PIXELS", None)

    def look():
        image, file = (importlib.import_module(f"PIL.{name}") for name in ("Image", "ImageFile"))
        return image.MAX_IMAGE_PIXELS, file.LOAD_TRUNCATED_IMAGES

    assert list(loader_of(look)) == [[(None, True)]]


def test_a_switch_that_the_code_names(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", "set here")
    assert list(loader_of(lambda: sys.dont_write_bytecode)) == [["set here"]]


def test_a_logger_is_made_by_its_own_library_and_then_gets_its_level(caplog):
    class Own(logging.Logger):
        pass

    def make():
        logging.setLoggerClass(Own)
        logger = logging.getLogger("made.late")
        return type(logger) is Own, logger.level

    caplog.set_level(13, "made.late")
    assert list(loader_of(make)) == [[(True, 13)]]


@pytest.mark.slow
def test_astropy_and_its_logger():
    log = pytest.importorskip("astropy").log
    loader = loader_of(lambda: (type(log).__name__, log.level), start_method="spawn")
    assert list(loader) == [[("AstropyLogger", log.level)]]
