import json
import os
import sys

import psutil
import toy

from tango_safeloader import SafeDataLoader

if __name__ == "__main__":
    sys.path.append(os.path.abspath("site-packages"))
    earlier = iter(
        SafeDataLoader(toy.Calls(int, 20), None, num_workers=1, start_method="forkserver")
    )

    import plain_library
    import uses_libraries

    loader = SafeDataLoader(
        uses_libraries.Probe(), num_workers=2, collate_fn=list, start_method="forkserver"
    )
    for limit in (20, 30):
        plain_library.LIMIT = limit
        assert list(loader) == [[(limit, True, b'"""')]] * 2
    # This worker was started before the server started afresh, and is still its child.
    assert list(earlier) == list(range(20))
    (server,) = psutil.Process().children()
    files = [file.path for file in server.open_files() if file.fd > 2]
    print(json.dumps([os.getpid(), server.pid, server.num_threads(), files]))
