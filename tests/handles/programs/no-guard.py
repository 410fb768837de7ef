"""A script with no __main__ guard, and a name that cannot be imported."""

import toy
from loader_choice import load

print("script ran")


def add_up(items):
    return sum(items)


print("read", list(load(toy.Calls(int), batch_size=2, collate_fn=add_up)))
