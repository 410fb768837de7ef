from tango_safeloader.handles import lazy, register_handle

__all__ = ["lazy", "register_handle"]
