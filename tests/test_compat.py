import platform
from importlib import metadata


def test_importing_names_every_missing_private_part_and_its_version(project):
    output = project.script("remove_parts.py")
    torch, tango = (f"{name} {metadata.version(name)}" for name in ("torch", "ai2-tango"))
    assert [line.strip() for line in output.splitlines() if " has no " in line] == [
        f"Python {platform.python_version()} has no "
        "multiprocessing.reduction.ForkingPickler._extra_reducers",
        f"{torch} has no torch.utils.data.DataLoader._get_iterator",
        f"{torch} has no torch.utils.data._utils.pin_memory.pin_memory",
        f"{tango} has no tango.common.lazy.Lazy()._params",
        f"{tango} has no tango.step.Step._run_with_work_dir",
    ], output
