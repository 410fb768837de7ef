"""The reports of ``inspect``, as lines to read."""

import json
import re
from collections.abc import Iterator
from typing import Any

MOST_CLASSES = 30
_SHOWN_ATTRIBUTES = 6
_KEYWORDS = """assert else error false for function if import importstr importbin in local null
tailstrict then self super true""".split()  # noqa: SIM905

Report = dict[str, Any]


def file_lines(report: Report) -> Iterator[str]:
    more = f", the first of {report['files']:,} files" if report["files"] > 1 else ""
    yield from _tree_lines(
        {**report["tree"], "name": report["file"] + more, "kind": "file"}, "", ""
    )
    yield ""
    if report["step"] is None:
        yield "No step is drafted: it has no datasets with rows, and no groups that are alike."
        return
    yield "A step that reads it. Keep the fields that you need, and check what belongs together:"
    yield ""
    yield "{"
    for key, value in report["step"].items():
        if key == "fields":
            yield "  fields: {"
            yield from (f"    {_jsonnet({k: v})[2:-2]}," for k, v in value.items())
            yield "  },"
        else:
            yield f"  {key}: {_jsonnet(value)},"
    yield "}"


def _tree_lines(node: Report, lead: str, indent: str) -> Iterator[str]:
    count = f"{node['count']:,} {node['kind']}s that are alike" if node["count"] > 1 else ""
    notes = [node.get("shape"), node.get("dtype"), count, node.get("storage")]
    notes += [
        node["kind"] == "broken link" and "a broken link",
        node.get("only_in_some") and "only in some",
    ]
    name = node["name"] + "/" * (node["kind"] == "group")
    yield "  ".join(filter(None, (lead + name, *notes)))
    attributes = [f"{key}={value}" for key, value in node["attributes"].items()]
    if attributes:
        rest = len(attributes) - _SHOWN_ATTRIBUTES
        bar = "│ " if node["members"] else "  "
        yield (
            f"{indent}{bar}attributes: {', '.join(attributes[:_SHOWN_ATTRIBUTES])}"
            + f" and {rest} more" * (rest > 0)
        )
    for number, member in enumerate(node["members"], 1):
        is_last = number == len(node["members"])
        yield from _tree_lines(
            member, indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  ")
        )


def _jsonnet(value: Any) -> str:
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=not str(value).isprintable())
    keys = (
        key
        if re.fullmatch("[A-Za-z_][A-Za-z_0-9]*", key) and key not in _KEYWORDS
        else _jsonnet(key)
        for key in value
    )
    return (
        "{ "
        + ", ".join(f"{k}: {_jsonnet(v)}" for k, v in zip(keys, value.values(), strict=True))
        + " }"
    )


def config_lines(report: Report) -> Iterator[str]:
    for name, step in report["steps"].items():
        yield f'Step "{name}"'
        width = max(map(len, step["splits"]))
        for split, found in step["splits"].items():
            yield f"  {split:<{width}}  {found['samples']:,} samples"
            for key, counts in found["classes"].items():
                listed = [f"{value}: {count:,}" for value, count in counts.items()]
                more = f" and {len(listed) - MOST_CLASSES:,} more" * (len(listed) > MOST_CLASSES)
                yield f"    {key}  {', '.join(listed[:MOST_CLASSES])}{more}"
        yield ""
    yield f"A batch of {report['loader']}"
    rows = [
        (name, f"({', '.join(map(str, f['shape']))})", f["dtype"], _range(f))
        for name, f in report["batch"].items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _range(figures: Report) -> str:
    if "examples" in figures:
        return ", ".join(map(repr, figures["examples"])) + ", ..."
    parts = (
        [f"{figures['min']:.6g} to {figures['max']:.6g}, mean {figures['mean']:.4g}"]
        if "min" in figures
        else []
    )
    return ", ".join(
        parts + [f"{figures['not_finite']:,} NaN or infinite"] * bool(figures["not_finite"])
    )
