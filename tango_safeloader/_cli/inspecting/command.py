"""``tango-safeloader inspect``."""

import collections
import json
import re
from typing import Any

import click
import numpy as np
from torch.utils.data import IterableDataset

from tango_safeloader._cli import subjects
from tango_safeloader._cli.common import (
    CONFIG_ENDINGS,
    config_options,
    errors_reported,
    load_config,
    users_output_aside,
)
from tango_safeloader._cli.inspecting import batch_views
from tango_safeloader._cli.inspecting.draft import draft_step
from tango_safeloader._cli.inspecting.file_tree import Node, read_tree, shape_text, type_text
from tango_safeloader._cli.inspecting.report_text import (
    MOST_CLASSES,
    Report,
    config_lines,
    file_lines,
)
from tango_safeloader._dataset.choosing.matching import label
from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._dataset.files.lookup import opened
from tango_safeloader._dataset.files.paths import file_proxies, path_shown
from tango_safeloader._hdf5.io.remote.credentials import is_url, public
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step
from tango_safeloader._util.errors import InputError, printable

_TRIAL = 256  # The samples that show whether a field has few enough values to be counted.
_BOOKKEEPING = re.compile(r"_N[Ce]|DIMENSION_|REFERENCE_LIST|CLASS$|NAME$|encoding-version|FIELD_")


@click.command()
@click.argument("source")
@click.option("-s", "--step", help="The step to look at. Default: the first with a loader.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Draw a batch into this PNG file.")
@config_options
def inspect(source: str, step: str | None, plot: str | None, as_json: bool, **given: Any) -> None:
    """Show what is in SOURCE: an HDF5 file, a quoted glob of them, or a config."""
    is_config = source.lower().endswith(CONFIG_ENDINGS)
    with users_output_aside(), errors_reported():
        if plot:
            batch_views.figure_class()  # Before the work, in case it is not installed.
        if not is_config and (step or given["workspace"]):
            raise InputError("--step and --workspace need a config, not a data file.")
        report = _of_config(source, step, plot, given) if is_config else _of_file(source, plot)
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    for line in (config_lines if is_config else file_lines)(report):
        click.echo(printable(line, one_line=True))
    if plot:
        click.echo(f"\nThe batch is drawn in {printable(plot, one_line=True)}.")


def _of_file(source: str, plot: str | None) -> Report:
    files = file_proxies(source)
    with opened(files[0]) as file:
        root = read_tree(file)
    has_secrets = is_url(source) and public(source) != source
    step = draft_step(root, "PUT THE URL HERE" if has_secrets else source, len(files))
    if plot and step is None:
        raise InputError(f"There is no batch to draw: no step reads {path_shown(files[0])}.")
    if plot and step:
        keys = {key: step[key] for key in ("groups", "window") if key in step}
        group = next(iter(step.get("splits", {}).values()), None)
        if isinstance(group, dict):
            inner = keys.get("groups", "")
            keys["groups"] = [f"{group['group']}/{name}" for name in np.ravel(inner)]
        dataset = HDF5Dataset(files[:8], step["fields"], **keys)
        batch_views.draw(
            _first_batch({"dataset": dataset, "batch_size": 8, "shuffle": True}), plot, {}
        )
    return {"file": path_shown(files[0]), "files": len(files), "tree": _as_json(root), "step": step}


def _as_json(node: Node) -> Report:
    found: Report = {"name": node.name, "kind": node.kind, "count": len(node.members)}
    if node.dtype is not None:
        kind = "encoded pictures" if node.holds_pictures else type_text(node.dtype)
        found |= {"shape": shape_text(node), "dtype": kind}
    found |= {"storage": node.storage} if node.storage else {}
    found |= {} if node.is_in_all else {"only_in_some": True}
    attributes = {k: v for k, v in node.attributes.items() if not _BOOKKEEPING.match(str(k))}
    found["attributes"] = {str(key): str(value)[:60] for key, value in attributes.items()}
    return found | {"members": list(map(_as_json, node.children))}


def _of_config(source: str, wanted: str | None, plot: str | None, given: dict[str, Any]) -> Report:
    config = load_config(source, needs_data=True, **given)
    title, options = subjects.from_config(config, wanted)
    steps: Report = {}
    chosen = next((each.step for each in config.steps if each.name == wanted), None)
    related = chosen and {each.name for each in (chosen, *chosen.recursive_dependencies)}
    for step in (each for each in config.steps if type(each.step) is HDF5Step):
        if not config.results.missing(step.step) and (not related or step.name in related):
            result = config.results.fill_in(step.step, step.step)
            splits = {name: _of_split(split) for name, split in result.items()}
            steps[step.name] = {"splits": splits, "metadata": result.metadata}
    batch = _first_batch(options)
    if plot:
        view = columnar_source(options["dataset"])
        classes = getattr(view and view.dataset, "metadata", {}).get("classes", {})
        batch_views.draw(batch, plot, classes)
    fields = {name: batch_views.figures_of(value) for name, value in batch_views.parts_of(batch)}
    return {"steps": steps, "loader": title, "batch": fields}


def _first_batch(options: dict[str, Any]) -> Any:
    if isinstance(options["dataset"], IterableDataset):
        options.pop("shuffle", None)
    for batch in SafeDataLoader(**{"seed": 0, **options, "num_workers": 0}):
        return batch
    raise InputError("The loader gives no batch.")


def _of_split(split: Any) -> Report:
    """Its size, and the counts of each field that has one whole number or name in a sample."""
    view, counts = columnar_source(split), {}
    assert view is not None
    table = view.dataset._hdf5  # type: ignore[attr-defined]
    trial = np.unique(np.linspace(0, len(split) - 1, min(len(split), _TRIAL)).astype(np.int64))
    trial = trial if view.rows is None else view.rows[trial]
    for key, field in table.sources.fields.items() if len(split) else ():
        if (
            field.origin in ("row", "crop")
            or np.size(first := table.values(key, trial[:1])[0]) != 1
        ):
            continue
        if np.asarray(first).dtype.kind in "fc" or not (
            field.classes or len(_counts(table.values(key, trial))) <= MOST_CLASSES
        ):
            continue
        found = _counts(view.field_values(key))
        if field.classes:
            counts[key] = {
                str(name): found.get(str(n), 0) for n, name in enumerate(table.figures[key])
            }
        elif len(found) <= MOST_CLASSES and len(found) < max(len(split), 2):
            counts[key] = found
    return {"samples": len(split), "classes": counts}


def _counts(values: np.ndarray) -> dict[str, int]:
    if values.dtype == object:
        return dict(sorted(collections.Counter(map(label, values)).items()))
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(map(label, distinct), counts.tolist(), strict=True))
