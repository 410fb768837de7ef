import collections

import h5py
import numpy as np
import pytest
import torch
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import ConcatTensorDictsCollator, DataCollator
from torch.utils.data import default_collate

from tango_safeloader import HDF5Dataset, PadCollator, SafeCollator, SafeDataLoader
from tango_safeloader._loader.components import check_arguments


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_stride=True, equal_nan=True)


@pytest.mark.slow
def test_the_collator_gives_tangos_result_for_tensors_and_numbers():
    items = [{"t": torch.ones(2) * i, "i": i, "f": i / 2, "b": bool(i), "s": "a"} for i in range(2)]
    ours, tangos = SafeCollator()(items), ConcatTensorDictsCollator()(items)
    assert ours.pop("s") == tangos.pop("s")
    torch.testing.assert_close(ours, tangos, rtol=0, atol=0)


def test_the_collator_stacks_numpy_values_and_leaves_ragged_ones():
    items = [
        {"a": np.full(2, i, ">f4"), "n": np.int16(i), "r": np.zeros(i), "s": np.bytes_(b"a")}
        for i in (1, 2)
    ]
    batch = SafeCollator()(items)
    torch.testing.assert_close(batch["a"], torch.tensor([[1.0, 1.0], [2.0, 2.0]]))
    torch.testing.assert_close(batch["n"], torch.tensor([1, 2], dtype=torch.int16))
    assert [len(row) for row in batch["r"]] == [1, 2]
    assert batch["s"] == [b"a", b"a"]


def test_the_collator_treats_other_items_as_torch_does():
    pair = collections.namedtuple("pair", "x y")
    for items in ([(np.ones(2), 1), (np.ones(2), 2)], [pair(1.0, 2), pair(3.0, 4)], [1, 2]):
        torch.testing.assert_close(SafeCollator()(items), default_collate(items))
    with pytest.raises(ConfigurationError, match="returned None"):
        SafeCollator()([None])


@pytest.mark.parametrize(
    "values",
    [
        [1, -(2**63)],
        [1, 2.5],
        [0.1, np.float64(0.2)],
        [0.1, 1e-50],
        [True, False],
        [np.float32(1), np.float32(2)],
        [np.int8(1), np.int64(300)],
        [np.bool_(1), np.bool_(0)],
        [np.array(1.5), np.array(2.5)],
        [np.ones(3, "f4"), np.ones(3, "i8")],
        [np.ones((2, 0)), np.ones((2, 0))],
        [np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)] * 2,
        [np.ones(3), torch.zeros(3)],
    ],
)
def test_the_quick_ways_give_what_torch_and_tango_give(values):
    items = [(value,) for value in values]
    assert_same(SafeCollator()(items), default_collate(items))
    if isinstance(values[0], (int, float)):
        items = [{"x": value} for value in values]
        assert_same(SafeCollator()(items), ConcatTensorDictsCollator()(items))


@pytest.mark.parametrize("size", [2, 2000])
def test_small_and_large_arrays_are_stacked_alike(size):
    def collated(*values):
        return SafeCollator()([{"x": value} for value in values])["x"]

    batch = collated(np.ones(size, "f4"), np.arange(2 * size, dtype="i4")[::2])
    assert_same(batch, torch.stack([torch.ones(size), 2 * torch.arange(size)]).double())
    assert batch.data_ptr() % 64 == 0
    for other in (np.ones(1), np.ones((1, size)), np.full(size, "a"), None):
        assert type(collated(np.ones(size), other)) is list


def test_a_worker_collates_as_the_main_process_does():
    dtypes = ["f4", ">i2", "u8", "q", "?", "c8", "g"]
    items = [{t: np.full(3, n, t) for t in dtypes} | {"n": np.int8(n)} for n in range(4)]
    (here,), (there,) = (list(SafeDataLoader(items, 4, num_workers=count)) for count in (0, 1))
    assert type(here.pop("g")) is type(there.pop("g"))
    assert_same(there, here)
    assert all(t.data_ptr() % 64 == 0 for t in there.values())


def test_nested_dicts_are_collated_if_asked():
    items = [{"a": {"b": {"c": np.ones(2) * n}, "name": "x"}, "n": n} for n in range(2)]
    assert SafeCollator()(items)["a"] == [item["a"] for item in items]
    (batch,) = SafeDataLoader(
        items, 2, collate_fn={"type": "safeloader::collate", "nested": "true"}
    )
    assert batch["a"].pop("name") == ["x", "x"]
    assert_same(
        batch, {"a": {"b": {"c": torch.tensor([[0.0, 0], [1, 1]]).double()}}, "n": torch.arange(2)}
    )


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (list, torch.int64),
        (lambda row: [float(n) for n in row], torch.float32),
        (lambda row: [np.int16(n) for n in row], torch.int16),
        (lambda row: np.array(row, ">i4"), torch.int32),
        (np.array, torch.int64),
        (lambda row: torch.tensor(row, dtype=torch.bfloat16), torch.bfloat16),
        (lambda row: torch.tensor(row, dtype=torch.int8), torch.int8),
        (lambda row: torch.tensor(row, dtype=torch.int64), torch.int64),
        (torch.tensor, torch.int64),
    ],
)
def test_padding(make, dtype):
    items = [{"t": make(row), "y": len(row)} for row in ([], [1, 2, 3], [4])]
    lengths = torch.tensor([0, 3, 1])
    padded = torch.tensor([[-1, -1, -1], [1, 2, 3], [4, -1, -1]], dtype=dtype)
    assert_same(PadCollator("t", -1)(items), {"t": padded, "y": lengths, "t_length": lengths})


def test_padding_has_a_value_for_each_field_and_keeps_the_other_axes():
    items = [{"x": np.ones((n, 2), "f4"), "y": [7] * n, "z": [[1, 2]] * n} for n in (1, 2)]
    batch = PadCollator(["x", "y", "z"], {"x": float("nan"), "y": "-100"})(items)
    assert_same(batch["x"], torch.tensor([[[1, 1], [np.nan] * 2], [[1, 1], [1, 1]]]))
    assert batch["y"].tolist() == [[7, -100], [7, 7]]
    assert batch["z"].tolist() == [[[1, 2], [0, 0]], [[1, 2], [1, 2]]]
    assert PadCollator("x")([{"x": []}] * 2)["x"].shape == (2, 0)


@pytest.mark.parametrize(
    ("items", "value", "message"),
    [
        ([{"tokens": [1]}], 0, "pad 'token'.* Did you mean 'tokens'"),
        ([{"token": 1}], 0, "single value"),
        ([{"token": np.ones(1, "u1")}], -1, "uint8, which cannot hold the value -1"),
        ([{"token": [1]}], 0.5, "cannot hold the value 0.5"),
        ([{"token": np.ones((1, 2))}, {"token": np.ones((1, 3))}], 0, "alike but for their first"),
        ([{"token": "text"}], 0, "must be numbers"),
        ([{"token": [1], "token_length": 1}], 0, "already have a key"),
        ([([1], 2)], 0, "items that are dicts"),
    ],
)
def test_what_cannot_be_padded_is_named(items, value, message):
    with pytest.raises(ValueError, match=message):
        PadCollator("token", value)(items)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "fields"),
        ({"fields": []}, "fields must be"),
        ({"fields": ["a"], "value": "none"}, "value must be"),
        ({"fields": ["a"], "value": {"b": 1}}, "not one of the fields"),
        ({"fields": ["a"], "valeu": 1}, "Did you mean 'value'"),
    ],
)
def test_a_config_for_padding_is_checked_without_any_data(keys, message):
    with pytest.raises(ValueError, match=f"collate_fn: .*{message}"):
        check_arguments("collate_fn", {"type": "safeloader::pad", **keys}, DataCollator)


@pytest.mark.parametrize("workers", [0, 1])
def test_whole_batches_of_ragged_rows_are_padded_as_their_items_would_be(tmp_path, workers):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["tokens"], file["starts"] = np.arange(1, 12, dtype=">i2"), [0, 0, 3, 5, 7, 8, 11]
    dataset = HDF5Dataset(tmp_path / "a.h5", {"t": {"name": "tokens", "offsets": "starts"}})
    pad = {"type": "safeloader::pad", "fields": ["t"], "value": -1}
    batches = list(SafeDataLoader(dataset, 2, collate_fn=pad, num_workers=workers))
    assert batches[0]["t"].tolist() == [[-1, -1, -1], [1, 2, 3]]
    assert_same(batches, [PadCollator("t", -1)([dataset[i], dataset[i + 1]]) for i in (0, 2, 4)])


@pytest.mark.parametrize("value", ["nan", "-inf"])
def test_a_config_can_pad_with_what_is_not_finite(value):
    batch = PadCollator("x", value)([{"x": [1.0]}, {"x": [2.0, 3.0]}])
    assert_same(batch["x"], torch.tensor([[1, float(value)], [2, 3]]))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.7e9, 1.7e9 + 1], torch.float64),
        ([0, -(2.0**24) - 1], torch.float64),
        ([0.5, 2.0**24], torch.float32),
        ([0.5, -float("inf")], torch.float32),
        ([0, 2**40], torch.int64),
    ],
)
def test_python_floats_that_float32_would_round_to_other_integers_stay_wide(values, dtype):
    batch = SafeCollator()([{"time": value} for value in values])["time"]
    assert (batch.dtype, batch.tolist()) == (dtype, values)
    assert PadCollator("time")([{"time": values}])["time"].tolist() == [values]


@pytest.mark.parametrize("collate", [SafeCollator(), PadCollator(["x"])])
def test_what_is_masked_becomes_nan_or_is_refused(collate):
    def items(dtype, mask):
        return [{"x": np.array([3, 4], dtype)}, {"x": np.ma.array([1, -999], dtype, mask=mask)}]

    np.testing.assert_equal(collate(items("f4", [0, 1]))["x"].numpy(), [[3, 4], [1, np.nan]])
    assert collate(items("i4", [0, 0]))["x"].tolist() == [[3, 4], [1, -999]]
    with pytest.raises(ValueError, match="masked array of whole numbers"):
        collate(items("i4", [0, 1]))
