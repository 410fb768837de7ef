import multiprocessing

from tango_safeloader import SafeDataLoader


def read():
    rows = list(SafeDataLoader(range(4), None, num_workers=2))
    return rows, multiprocessing.current_process().daemon


if __name__ == "__main__":
    with multiprocessing.Pool(1) as pool:
        print(*pool.apply(read))
