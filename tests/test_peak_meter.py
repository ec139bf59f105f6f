"""The CPU meter and allocator, against blocks that another thread frees late, as XLA's does."""

import contextlib
import ctypes
import gc
import mmap
import sys
import threading
import time
import types

import pytest

from node_train.backend.cpu.memory import CpuMemory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SIZE = 32 * 2**20


@pytest.fixture
def meter():
    with contextlib.closing(CpuMemory(2**40)) as meter:
        yield meter


def workspace():
    return mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE, prot=mmap.PROT_WRITE)


def freed_late():
    threading.Timer(0.01, workspace().close).start()


def allocator(budget_bytes):
    found = CpuMemory(budget_bytes)
    found.expect(types.SimpleNamespace(needed_bytes=SIZE, fresh_bytes=SIZE))
    return contextlib.closing(found)


def test_calls_wait_for_the_last_workspace_when_two_would_not_fit(meter):
    meter.measure_from_here(0)
    with allocator(int(1.5 * SIZE)) as tight:
        for _ in range(3):
            tight.run(freed_late)
    assert meter.peak_bytes() == pytest.approx(SIZE, rel=0.2)
    assert tight.waited_s > 0.01


def test_nothing_waits_where_there_is_room():
    with allocator(10 * SIZE) as roomy:
        for _ in range(3):
            roomy.run(freed_late)
    assert roomy.waited_s == 0


def test_the_warm_ups_workspace_does_not_hide_the_next(meter):
    release = threading.Timer(0.002, workspace().close)
    release.start()
    meter.measure_from_here(0)
    release.join()
    with workspace():
        assert meter.peak_bytes() == pytest.approx(SIZE, rel=0.2)


def test_a_workspace_that_another_thread_kept_is_no_part_of_a_steps_peak(meter):
    meter.expect(types.SimpleNamespace(needed_bytes=SIZE, fresh_bytes=SIZE))
    meter.measure_from_here(0)
    with workspace():
        meter.run(lambda: workspace().close(), is_warm_up=True)
    assert meter.warm_up_peak_bytes == pytest.approx(SIZE, rel=0.2)
    assert meter.peak_bytes() == pytest.approx(2 * SIZE, rel=0.2)


def test_garbage_that_is_collected_during_training_does_not_hide_the_peak(meter):
    gc.collect()
    cycle = [workspace()]
    cycle.append(cycle)
    del cycle
    meter.measure_from_here(0)
    gc.collect(0)
    with workspace():
        assert meter.peak_bytes() == pytest.approx(SIZE, rel=0.2)


def test_memory_that_the_user_holds_is_not_waited_for(monkeypatch):
    with allocator(int(1.5 * SIZE)) as tight:
        tight.run(list)
        with workspace():
            waits = []
            monkeypatch.setattr("time.sleep", waits.append)
            tight.run(lambda: None)
            assert not waits


def test_what_a_batch_left_behind_is_given_back_before_a_step_that_fills_the_budget(monkeypatch):
    with allocator(SIZE) as full:
        kept = {"bytes": 3 * 2**18}
        libc = types.SimpleNamespace(mallopt=max, malloc_trim=lambda pad: kept.update(bytes=0))
        monkeypatch.setattr(full, "_libc", libc)
        monkeypatch.setattr(full, "_growth_bytes", lambda: kept["bytes"])
        assert full.run(lambda: kept["bytes"]) == 0


def mallopt_calls(budget_bytes, monkeypatch):
    calls = []
    with allocator(budget_bytes) as found:
        libc = types.SimpleNamespace(mallopt=lambda *x: calls.append(x[1]), malloc_trim=abs)
        monkeypatch.setattr(found, "_libc", libc)
        for is_warm_up in (True, False):
            found.run(lambda: None, is_warm_up=is_warm_up)
    return calls


@pytest.mark.parametrize("workspaces", [10, 100])
def test_with_memory_to_spare_mallocs_settings_are_not_touched(workspaces, monkeypatch):
    assert mallopt_calls(workspaces * SIZE, monkeypatch) == []


@pytest.mark.parametrize(
    ("settings", "thresholds"),
    [
        ({}, [2**25, 2**26]),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, [2**16, 2**17]),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=0x100000:other=1"}, [2**17, 2**20]),
    ],
)
def test_a_tight_budget_puts_back_the_environments_thresholds(settings, thresholds, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert mallopt_calls(SIZE, monkeypatch)[-2:] == thresholds


def test_a_warm_up_counts_the_workspace_that_malloc_had_kept():
    libc = ctypes.CDLL("libc.so.6")
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

    def step():
        # Never written to, so that it adds nothing to resident memory, like a block that was kept.
        block = libc.malloc(SIZE)
        time.sleep(0.2)
        libc.free(block)

    with allocator(100 * SIZE) as roomy:
        roomy.measure_from_here(0)
        roomy.run(step, is_warm_up=True)
    assert roomy.warm_up_peak_bytes == pytest.approx(SIZE, rel=0.1)
    assert roomy.peak_bytes() >= roomy.warm_up_peak_bytes
