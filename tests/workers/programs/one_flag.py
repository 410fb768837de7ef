"""A stock step with a stock loader, a lambda and a global that is set at run time."""

from tango import Step
from torch.utils.data import DataLoader

SETTINGS = {"scale": 1}


@Step.register("read")
class Read(Step):
    def run(self) -> None:
        SETTINGS["scale"] = 10
        loader = DataLoader(
            range(4), num_workers=2, collate_fn=lambda rows: rows[0] * SETTINGS["scale"]
        )
        print("rows", list(loader))
