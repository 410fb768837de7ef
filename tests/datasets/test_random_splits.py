"""Over random layouts and keys, nothing is in two splits or folds, and the values are h5py's."""

import itertools
from pathlib import Path

import h5py
import numpy as np
import pytest

from .examples import column, splits

pytestmark = pytest.mark.usefixtures("here")


def write_layout(generator):
    """Writes the files and a table. Gives each row's facts by its number, and the step's keys."""
    files, groups = int(generator.choice([1, 9, 3])), int(generator.choice([1, 5]))
    rows, start = [], 0
    for file_number in range(files):
        with h5py.File(f"part{file_number + 5}.h5", "w") as file:
            for group_number in range(groups):
                group = file.create_group(f"g{group_number}") if groups > 1 else file
                count = int(generator.integers(40, 60) * max(1, 12 // (files * groups)))
                group["number"] = np.arange(start, start := start + count)
                options = (
                    {"chunks": (7, 2), "compression": "gzip"} if generator.random() < 0.5 else {}
                )
                group.create_dataset("x", data=generator.normal(size=(count, 3)), **options)
                group["who"] = np.repeat(generator.integers(30, size=count), 12)[:count]
                group["ok"] = generator.random(count) > 0.04
                for x, who, ok in zip(*(group[key][()] for key in ("x", "who", "ok")), strict=True):
                    source = file_number, group_number
                    rows.append(
                        {"x": x, "who": who, "ok": ok, "file": file_number, "group": source}
                    )
    Path("t.csv").write_text("who,kind\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(30)))
    keys = {"path": "part*.h5", "table": {"path": "t.csv", "key": "who", "match": "who"}}
    units = ["row", "order", "who"] + ["file"] * (files > 8) + ["group"] * (files * groups > 8)
    return rows, keys | ({"groups": "g*"} if groups > 1 else {}), units


@pytest.mark.parametrize("seed", range(32))
@pytest.mark.slow
def test_a_random_config(seed):
    generator = np.random.default_rng(seed)
    rows, keys, units = write_layout(generator)
    by, window = units[generator.integers(len(units))], [None, 3][generator.integers(2)]
    filters, joined, limits, has_folds = (generator.random(4) < 0.5).tolist()
    keys |= {"split_by": by, "window": window, "concatenate": joined, "seed": seed}
    keys |= {"stride": window or 1} if by == "row" else {}
    keys |= {"where": {"name": "ok", "equals": True}} if filters else {}
    keys |= {"stratify": {"table": "kind"}} if by in ("row", "who") and seed % 2 else {}
    keys["fields"] = {"number": "number", "x": "x", "y": {"table": "kind", "classes": True}}
    own = {"limit": 0.5} if limits else {}
    configs = [{"splits": {"train": {"fraction": 0.5, **own}, "val": 0.25, "test": 0.25}}]
    if has_folds:
        configs = [
            {"splits": {"train": own, "test": 0.25}, "folds": 3, "fold": n} for n in range(3)
        ]

    def unit(number):
        return number if by in ("row", "order") else rows[number][by]

    seen = []
    for config in configs:
        seen.append(used := {})
        for name, split in splits(**keys, **config).items():
            numbers = np.array(column(split, "number")).reshape(len(split), -1)
            used[name] = {*numbers.flat}
            assert np.ravel(column(split)).tolist() == [
                v for n in numbers.flat for v in rows[n]["x"]
            ]
            assert np.ravel(column(split, "y")).tolist() == [
                rows[n]["who"] % 2 for n in numbers.flat
            ]
            assert (np.diff(numbers) == 1).all() and all(
                rows[n]["ok"] for n in used[name] if filters
            )
            assert joined or all(
                rows[each[0]]["group"] == rows[each[-1]]["group"] for each in numbers
            )
        for one, other in itertools.combinations(used.values(), 2):
            assert not set(map(unit, one)) & set(map(unit, other))
        if by == "order":
            for number in itertools.chain(*(used[name] for name in used.keys() - {"train"})):
                earlier = (
                    n for n in used["train"] if joined or rows[n]["group"] == rows[number]["group"]
                )
                assert max(earlier, default=-1) < number
        if not (window or limits or (has_folds and by == "order")):
            assert set().union(*used.values()) == {
                n for n, r in enumerate(rows) if r["ok"] or not filters
            }
    for one, other in itertools.combinations(seen, 2):
        assert one["test"] == other["test"]
        assert not set(map(unit, one["validation"])) & set(map(unit, other["validation"]))
