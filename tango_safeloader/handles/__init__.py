"""Recipes, lazy-reopen proxies, and the table of handle kinds."""

from tango_safeloader.handles import custom, families
from tango_safeloader.handles.custom import lazy, register_handle
from tango_safeloader.handles.proxy import rebuild
from tango_safeloader.handles.registration import install

__all__ = ["lazy", "rebuild", "register_handle"]

install([*custom.KINDS, *families.KINDS])
