from pathlib import Path

from tango import step

from tango_safeloader._hdf5.io.arenas import automatic_budget


@step()
def budget(name: str) -> None:
    Path(f"{name}.budget").write_text(str(automatic_budget()))
