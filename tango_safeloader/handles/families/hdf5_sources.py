from tango_safeloader.storage.sources import require_sources as check_sources  # noqa: F401
