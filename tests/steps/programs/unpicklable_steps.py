"""A dataset that holds a generator, and steps that make it and load it."""

import toy
from tango import Step
from tango.common import FromParams

from tango_safeloader import SafeLoaderStep


class Bad(toy.Calls, FromParams):
    def __init__(self):
        super().__init__(int, readers={"[bold]train[/]": [(i for i in ())]})


@Step.register("first")
class First(Step):
    CACHEABLE = False

    def run(self) -> Bad:
        print("first ran")
        return Bad()


@Step.register("second")
class Second(SafeLoaderStep):
    def run(self, data: Bad) -> None:
        list(self.dataloader(data))
