"""The CPU meter, against blocks of known size that another thread frees late, as XLA's does."""

import contextlib
import mmap
import sys
import threading

import jax
import pytest

from node_train.training.memory import PeakMeter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SIZE = 32 * 2**20


@pytest.fixture
def meter():
    with contextlib.closing(PeakMeter(jax.devices("cpu")[:1])) as meter:
        yield meter


def workspace():
    return mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE, prot=mmap.PROT_WRITE)


def test_a_call_waits_for_the_last_workspace_when_two_would_not_fit(meter):
    meter.rebase(0)
    threading.Timer(0.01, workspace().close).start()
    meter.make_room(SIZE, int(1.5 * SIZE))
    with workspace():
        assert meter.peak_bytes() == pytest.approx(SIZE, rel=0.2)


def test_the_warm_ups_workspace_does_not_hide_the_next(meter):
    release = threading.Timer(0.002, workspace().close)
    release.start()
    meter.rebase(0)
    release.join()
    with workspace():
        assert meter.peak_bytes() == pytest.approx(SIZE, rel=0.2)


def test_memory_that_stays_is_waited_for_only_once(meter, monkeypatch):
    meter.rebase(0)
    with workspace():
        meter.make_room(SIZE, int(1.5 * SIZE))
        waits = []
        monkeypatch.setattr("time.sleep", waits.append)
        meter.make_room(SIZE, int(1.5 * SIZE))
        assert not waits
