import sys

from observing import observe
from tango import step


@step()
def work():
    observe()
    assert "tango_safeloader" not in sys.modules
