"""Runs the examples in a JSON file, each in a new folder and with new globals."""

import json
import os
import sys
from pathlib import Path

project = Path.cwd()
for number, code in enumerate(json.loads(Path(sys.argv[1]).read_text())):
    os.mkdir(project / str(number))
    os.chdir(project / str(number))
    exec(compile(code, f"example {number}", "exec"), {"__name__": "__main__"})
    print("example ran")
