"""A step leaves the process as it found it, and is not swayed by it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tango_safeloader import SafeDataLoader, SafeLoaderStep


class Call(SafeLoaderStep):
    CACHEABLE = False

    def run(self, body):
        return body(self)


def run(body, **keys):
    return Call(body=body, step_unique_id_override="call", **keys).result()


def settings():
    """What this thread's loaders get: a worker count, a seed, and our context."""
    safe = SafeDataLoader(range(2))
    plain = torch.utils.data.DataLoader(range(2), num_workers=1)
    return safe.num_workers, safe.seed is not None, plain.multiprocessing_context is not None


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_other_threads_neither_get_a_steps_defaults_nor_shift_its_seeds():
    def disturbed(step):
        assert older.submit(settings).result() == (0, False, False)
        assert older.submit(in_new_thread, settings).result() == (0, False, False)
        return step.dataloader(range(2)).seed

    with ThreadPoolExecutor(1) as older:
        older.submit(int).result()
        assert run(disturbed, num_workers=3) == run(lambda step: step.dataloader(range(2)).seed)


def test_threads_that_a_step_starts_have_its_defaults_until_it_ends():
    def body(step):
        assert in_new_thread(lambda: in_new_thread(settings)) == (3, True, True)
        assert pool.submit(settings).result() == (3, True, True)

    with ThreadPoolExecutor(1) as pool:
        run(body, num_workers=3)
        assert pool.submit(settings).result() == (0, False, False)
        later = run(lambda step: pool.submit(settings).result(), num_workers=2)
        assert later == (0, False, False)


def test_steps_that_run_at_once_each_keep_their_own_threads():
    both_running = threading.Barrier(2, timeout=30)

    def body(step):
        both_running.wait()
        count = in_new_thread(settings)[0]
        both_running.wait()
        return count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda count: run(body, num_workers=count), (1, 2))) == [1, 2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (threading.Thread, "start"),
        (torch.cuda, "manual_seed_all"),
        (torch.utils.data.DataLoader, "multiprocessing_context"),
    ],
)
def test_our_patches_go_and_another_librarys_stay(monkeypatch, owner, name):
    original = vars(owner)[name]
    monkeypatch.setattr(owner, name, original)  # So that it is put back.
    assert run(lambda step: vars(owner)[name]) is not original
    assert vars(owner)[name] is original

    def patch(step):
        ours = vars(owner)[name]
        if isinstance(ours, property):
            setattr(owner, name, property(ours.fget, ours.fset))
        else:
            setattr(owner, name, lambda *args, **kwargs: ours(*args, **kwargs))
        return vars(owner)[name]

    assert run(patch, num_workers=1) is vars(owner)[name]
    assert in_new_thread(settings) == (0, False, False)
    assert run(lambda step: in_new_thread(settings), num_workers=2) == (2, True, True)
