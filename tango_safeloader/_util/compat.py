"""What may be missing from another version or system.

The private parts of other libraries that this package uses are checked once, at import. A
release that drops one then fails here, by name, and not in the middle of an epoch.
"""

import importlib
import inspect
import pkgutil
import platform
import re
import sys
from importlib import metadata

_COLLATED = ("numpy_array", "numpy_scalar", "int", "float")

# "module:name" is found by that name, and "module:Class().name" is an attribute of instances.
_PARTS = {
    "Python": [
        "copy:_reconstruct",
        "copyreg:_slotnames",
        "multiprocessing.connection:_ConnectionBase",
        "multiprocessing.context:set_spawning_popen",
        "multiprocessing.heap:Arena",
        "multiprocessing.process:BaseProcess._bootstrap",
        "multiprocessing.process:BaseProcess()._config",
        "multiprocessing.process:BaseProcess()._popen",
        "multiprocessing.process:BaseProcess()._target",
        "multiprocessing.reduction:ForkingPickler._extra_reducers",
        "multiprocessing.spawn:get_preparation_data",
        "random:_inst",
    ],
    "h5py": ["h5py._objects:phil._is_owned", "h5py:HLObject()._id"],
    "numpy": ["numpy.random.mtrand:_rand._bit_generator"],
    "torch": [
        "torch.nn:Module()._forward_pre_hooks_with_kwargs",
        "torch.utils.data:DataLoader._get_iterator",
        "torch.utils.data:DataLoader._index_sampler",
        "torch.utils.data:DataLoader().__initialized",
        "torch.utils.data:DataLoader()._iterator",
        "torch.utils.data._utils.collate:collate",
        *(f"torch.utils.data._utils.collate:collate_{name}_fn" for name in _COLLATED),
        "torch.utils.data._utils.collate:default_collate_fn_map",
        "torch.utils.data._utils.pin_memory:pin_memory",
        "torch.utils.data._utils.worker:WorkerInfo",
        "torch.utils.data._utils.worker:_generate_state",
        "torch.utils.data._utils.worker:_worker_info",
        "torch.utils.data.datapipes.datapipe:_DataPipeSerializationWrapper",
    ],
    "ai2-tango": [
        "tango.common.from_params:infer_constructor_params",
        "tango.common.from_params:infer_method_params",
        "tango.common.lazy:Lazy()._constructor",
        "tango.common.lazy:Lazy()._constructor_extras",
        "tango.common.lazy:Lazy()._params",
        "tango.step:Step._ordered_dependencies",
        "tango.step:Step._run_with_work_dir",
        "tango.step:Step._to_params",
        "tango.step:WithUnresolvedSteps",
        "tango.step_graph:StepGraph._check_unsatisfiable_dependencies",
        "tango.step_graph:StepGraph._find_step_dependencies",
        "tango.step_graph:StepGraph._get_ordered_steps",
        "tango.step_graph:StepGraph._replace_step_dependencies",
        "tango.step_info:EnvironmentMetadata",
    ],
}
if sys.platform == "linux":  # For the fork server.
    _PARTS["Python"] += [
        "multiprocessing.resource_tracker:_resource_tracker._fd",
        "multiprocessing.util:_args_from_interpreter_flags",
        "multiprocessing.util:_exit_function",
        "multiprocessing.util:_flush_std_streams",
    ]


def _exists(part: str) -> bool:
    # A library that cannot be imported at all has a better error of its own.
    library = part.partition(":")[0].partition(".")[0]
    importlib.import_module(library)
    name, _, field = part.partition("().")
    try:
        found = pkgutil.resolve_name(name)
    except AttributeError:
        return False
    except ModuleNotFoundError as error:
        if not (error.name and part.startswith(error.name)):
            raise
        return False
    return not field or _uses_field(found, field)


def _uses_field(cls: type, field: str) -> bool:
    """Read in the source: an instance would start workers, and a tracer may wrap the methods."""
    used = re.compile(rf"self\.{field}\b")
    try:
        sources = (inspect.getsource(sys.modules[base.__module__]) for base in cls.__mro__[:-1])
        return any(map(used.search, sources))
    except (KeyError, OSError, TypeError):  # With no source to read, nothing is known against it.
        return True


def _version(owner: str) -> str:
    try:
        return platform.python_version() if owner == "Python" else metadata.version(owner)
    except metadata.PackageNotFoundError:
        return "(version unknown)"


def _require_parts() -> None:
    missing = [
        f"  {owner} {_version(owner)} has no {part.replace(':', '.')}\n"
        for owner, parts in _PARTS.items()
        for part in parts
        if not _exists(part)
    ]
    if missing:
        raise ImportError(
            f"tango_safeloader cannot work with what is installed:\n{''.join(missing)}"
            "Upgrade tango-safeloader, or install a version that its manual lists as compatible."
        )


_require_parts()
