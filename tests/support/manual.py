"""Following a page of the manual as its reader would."""

import re
import shlex
import sys

import h5py
import numpy as np


def write_scans(path, value=255):
    with h5py.File(path, "w") as file:
        file["images"] = (np.arange(6400) % value).astype("uint8").reshape(100, 8, 8)
        file["labels"] = np.arange(100) % 10


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def follow(project, page):
    """Saves each block that begins with a file's name, and runs the other Python and the `sh`."""
    outputs, alone = [], {"PYTHONPATH": ""}
    for language, code in blocks(page):
        if name := re.match(r"(?:#|//) (\w+\.(?:py|jsonnet))\n", code):
            project.write(name[1], code)
        elif language == "python":
            outputs.append(project.python(code, name="example.py", env=alone))
        elif language == "sh":
            for program, *arguments in map(shlex.split, code.splitlines()):
                program = sys.executable if program == "python" else program
                outputs.append(project.run(program, *arguments, env=alone))
    return "\n".join(outputs)
