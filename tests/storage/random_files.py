"""Random HDF5 datasets and selections, and results in a form that can be compared exactly."""

import h5py
import numpy as np
import torch

NUMBERS = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
OTHERS = [
    np.dtype("g"),
    np.dtype("S5"),
    np.dtype("V3"),
    h5py.string_dtype("utf-8", 4),
    h5py.string_dtype(),
    h5py.vlen_dtype("i2"),
    h5py.enum_dtype({"a": 0, "b": 1, "c": 7}, ">i2"),
    np.dtype([("a", "u1"), ("b", ">f8")]),
    np.dtype([("a", "u1"), ("b", "<f4", (2,)), ("c", "S2"), ("d", "?")], align=True),
    np.dtype([("inner", [("x", "i2"), ("y", "c8")]), ("z", "u4")]),
    np.dtype([("n", "i4"), ("text", h5py.string_dtype())]),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_dtype(rng):
    if rng.random() < 0.35:
        return pick(rng, OTHERS)
    return np.dtype(pick(rng, NUMBERS)).newbyteorder(pick(rng, "<>"))


def random_values(rng, shape, dtype):
    if dtype.subdtype:
        return random_values(rng, shape + dtype.shape, dtype.base)
    values, numbers = np.zeros(shape, dtype), rng.integers(0, 100, shape)
    if dtype.names:
        for name in dtype.names:
            values[name] = random_values(rng, shape, dtype[name])
    elif dtype.kind == "O":
        text = h5py.check_string_dtype(dtype)
        for at in np.ndindex(shape):
            values[at] = f"é{numbers[at]}" if text else np.arange(numbers[at] % 4, dtype="i2")
    elif dtype.kind == "V":
        values = np.frombuffer(rng.bytes(values.nbytes), dtype).reshape(shape)
    elif h5py.check_enum_dtype(dtype) or dtype.kind == "b":
        values[...] = numbers % 2
    else:
        values[...] = numbers * {"f": 0.37, "c": 0.37 - 2j}.get(dtype.kind, 1)
    return values


def write_dataset(group, name, rng):
    dtype = random_dtype(rng)
    sequences = h5py.check_vlen_dtype(dtype) == "i2"
    shape = (int(rng.integers(1, 40)), *rng.integers(1, 9, rng.integers(0, 4)).tolist())
    shape = shape[:1] if sequences else pick(rng, [shape] * 12 + [(), (), (0, 3), (4, 0)])
    options = {}
    if shape and all(shape) and rng.random() < 0.7:
        whole = rng.random() < 0.5
        rows = 1 if rng.random() < 0.3 else int(rng.integers(1, shape[0] + 4))
        chunks = (rows, *(n if whole else int(rng.integers(1, n + 2)) for n in shape[1:]))
        grows = (step > n or rng.random() < 0.15 for step, n in zip(chunks, shape, strict=True))
        options = dict(
            chunks=chunks,
            maxshape=tuple(None if grow else n for grow, n in zip(grows, shape, strict=True)),
            compression=pick(rng, ["gzip", "gzip", "gzip", "lzf", None, None]),
            shuffle=rng.random() < 0.4,
            fletcher32=rng.random() < 0.3 and not dtype.hasobject,
        )
    if dtype.kind in "iuf" and not dtype.metadata and rng.random() < 0.5:
        options["fillvalue"] = 7
    dataset = group.create_dataset(name, shape, dtype, **options)
    values = random_values(rng, shape, dtype)
    if sequences:
        for row, value in enumerate(values):
            dataset[row] = value
    elif rng.random() < 0.7 or not shape:
        dataset[...] = values
    elif (written := int(rng.integers(0, max(1, shape[0])))) and all(shape):
        dataset[:written] = values[:written]
    for key in "abc"[: rng.integers(4)]:
        kind = random_dtype(rng)
        if h5py.check_vlen_dtype(kind) != "i2":
            dataset.attrs[key] = random_values(rng, pick(rng, [(), (1,), (2, 3)]), kind)


def write_file(path, seed, count):
    """The datasets are named by their numbers."""
    rng = np.random.default_rng(seed)
    user_block, version = pick(rng, [0, 0, 512]), pick(rng, ["earliest", "latest"])
    with h5py.File(path, "w", userblock_size=user_block, libver=version) as file:
        file["padding"] = np.zeros(rng.integers(1, 9), "u1")  # Puts the data out of alignment.
        for number in range(count):
            write_dataset(file, str(number), rng)
    return path


def random_index(rng, length):
    def bound():
        return None if rng.random() < 0.3 else int(rng.integers(-length - 2, length + 3))

    kind = rng.random()
    if kind < 0.3:
        return pick(rng, [int, int, np.int64, np.int8])(rng.integers(-length - 1, length + 1))
    if kind < 0.7:
        return slice(bound(), bound(), pick(rng, [None] * 8 + [1, 2, 3, 50, -1, 0]))
    if kind < 0.87:
        indices = np.flatnonzero(rng.random(length) < rng.random())
        return pick(rng, [indices, indices.tolist(), indices.astype("u1"), indices - length])
    odd = [..., ..., None, 1.0, "a", True, [0, 0], [1, 0], [length], [[0]], [0.0], (0,), 10**30]
    odd += [range(length), rng.random(length) < 0.5, np.array(0), torch.tensor(0), slice(0.5, 2)]
    return pick(rng, [*odd, slice(np.int64(0), torch.tensor(1)), slice(-(10**30), 10**30), []])


def random_selection(rng, shape):
    if rng.random() < 0.12:
        return pick(rng, [(), ..., (...,), slice(None)])
    if rng.random() < 0.4:
        return random_index(rng, shape[0] if shape else 1)
    lengths = [*shape, 1][: rng.integers(len(shape) + 1) + (rng.random() < 0.1)]
    items = [random_index(rng, length) for length in lengths]
    if rng.random() < 0.25:
        items.insert(rng.integers(len(items) + 1), ...)
    return tuple(items)


def exact(value):
    """Plain data that is equal only for values that a program cannot tell apart."""
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [exact(item) for item in value]
    if isinstance(value, np.dtype):
        return value.type, value.str, value.metadata, repr(value.fields)
    if not isinstance(value, (np.ndarray, np.generic)):
        return type(value).__name__, repr(value)
    form = [type(value).__name__, value.shape, value.dtype.str, repr(value.dtype.metadata)]
    if isinstance(value, np.ndarray):
        form += [value.flags.writeable, value.flags.c_contiguous, value.flags.aligned]
    if value.dtype.names:
        return *form, repr(value.dtype), [exact(value[name]) for name in value.dtype.names]
    return *form, [exact(item) for item in value.flat] if value.dtype == object else value.tolist()


def outcome(function, *args):
    try:
        value = function(*args)
    except Exception as error:
        return "raises", type(error).__name__
    found = repr(exact(value))
    spoil(value)
    return found


def spoil(value):
    """Change a result in place, as a transform may. Later reads must not see it."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value[...] = np.zeros((), value.dtype)
    elif isinstance(value, np.void) and value.dtype.names:
        value[0] = np.zeros_like(value[0])


def observe(file, name, seed, count=25):
    """All that a program sees of one dataset, by ``file[name]``, as (question, outcome)."""
    rng, seen = np.random.default_rng([seed, int(name)]), []
    for fact in ("shape", "dtype", "ndim", "size", "chunks", "nbytes"):
        seen.append((fact, outcome(getattr, file[name], fact)))
    for function in (len, np.asarray, list):
        seen.append((function.__name__, outcome(function, file[name])))
    attributes = file[name].attrs
    seen.append(("attrs", (list(attributes), len(attributes), "b" in attributes)))
    seen += [(key, outcome(attributes.__getitem__, key)) for key in "abcdabc"]
    shape = file[name].shape
    for _ in range(count):
        selection = random_selection(rng, shape)
        seen.append((repr(selection), outcome(file[name].__getitem__, selection)))
    for _ in range(2):  # These are h5py's own, but go through datasets that are kept open.
        selection = random_selection(rng, shape)
        seen += [(way.__name__, outcome(way, file[name], selection)) for way in _WAYS_OF_H5PY]
    return seen


def as_float(dataset, selection):
    return dataset.astype("f8")[selection]


def as_text(dataset, selection):
    return dataset.asstr()[selection]


def converted(dataset, _):
    return np.asarray(dataset, "f4")


def read_directly(dataset, _):
    dataset.read_direct(out := np.zeros(dataset.shape, dataset.dtype))
    return out


_WAYS_OF_H5PY = (as_float, as_text, converted, read_directly)
