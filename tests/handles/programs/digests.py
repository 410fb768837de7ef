"""Prints the digest of each file below the working directory, by its top folder."""

import hashlib
import json
import pathlib

found = {}
for path in pathlib.Path().rglob("*"):
    # SQLite's and LMDB's readers announce themselves in these, as this process does.
    shared = path.name.endswith(("-shm", "lock.mdb"))
    data = path.read_bytes() if path.is_file() and not shared else b""
    found.setdefault(path.parts[0], {})[str(path)] = hashlib.md5(data).hexdigest()
print(json.dumps(found))
