import platform
from importlib import metadata

REMOVE_PARTS = """
import multiprocessing.heap, sys, tango.integrations.torch, torch

del multiprocessing.reduction.ForkingPickler._extra_reducers
del torch.utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers
sys.modules["torch.utils.data._utils.signal_handling"] = None
del tango.Step._run_with_work_dir

class Renamed:
    def __init__(self):
        self._constructor = self._constructor_extras = self._arguments = None

tango.common.lazy.Lazy = Renamed

def traced(method):
    return lambda *args, **kwargs: method(*args, **kwargs)

for name in ("__init__", "__iter__"):  # Wrapped, which is not missing.
    setattr(torch.utils.data.DataLoader, name, traced(getattr(torch.utils.data.DataLoader, name)))

try:
    import tango_safeloader
except ImportError as error:
    print(error)
"""


def test_importing_names_every_missing_private_part_and_its_version(project):
    output = project.python(REMOVE_PARTS)
    torch, tango = (f"{name} {metadata.version(name)}" for name in ("torch", "ai2-tango"))
    assert [line.strip() for line in output.splitlines() if " has no " in line] == [
        f"Python {platform.python_version()} has no "
        "multiprocessing.reduction.ForkingPickler._extra_reducers",
        f"{torch} has no torch.utils.data.dataloader._MultiProcessingDataLoaderIter"
        "._shutdown_workers",
        f"{torch} has no torch.utils.data._utils.signal_handling._remove_worker_pids",
        f"{tango} has no tango.common.lazy.Lazy()._params",
        f"{tango} has no tango.step.Step._run_with_work_dir",
    ], output
