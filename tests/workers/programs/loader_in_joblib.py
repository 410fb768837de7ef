"""Reads with workers inside a process of joblib's, whose start method only joblib knows."""

import joblib


def job():
    import toy

    from tango_safeloader import SafeDataLoader

    return list(SafeDataLoader(toy.Calls(lambda index: index**2, 4), None, num_workers=2))


print("rows", joblib.Parallel(2, backend="loky")([joblib.delayed(job)()]))
