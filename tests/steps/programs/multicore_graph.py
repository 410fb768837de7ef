"""Runs a graph that is built in Python under the multicore executor."""

from counting_steps import Count, count
from tango import StepGraph
from tango.cli import execute_step_graph, prepare_executor, tango_cli
from tango.workspaces import LocalWorkspace

a = Count(rows=4, num_workers=2, worker_options={"prefetch_factor": 7})
b = count(rows=4, num_workers=3)
with tango_cli():
    space = LocalWorkspace("space")
    executor = prepare_executor(space, include_package=["counting_steps"], parallelism=2)
    execute_step_graph(StepGraph({"a": a, "b": b}), space, executor)
print("results", a.result(space), b.result(space))
