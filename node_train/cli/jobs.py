"""Runs a verb on a composed config, in this process or in a fresh one."""

import dataclasses
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ..cautions import plain_cautions
from ..planning import BudgetError
from .errors import message
from .experiment import Config
from .start import keep_cpu_backend


@dataclasses.dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    minimum_bytes: int | None = None
    # What the verb returned.
    score: float | None = None


def find_users_code(verb: str, config: Config) -> None:
    """Let a `_target_` name a module in the current folder, as under `python script.py`."""
    # Someone else's run may be the current folder, so merely opening a run imports nothing there.
    runs_users_code = verb not in ("evaluate", "predict", "report") or config.get("trust")
    if runs_users_code and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def run(verb: str, config: Config) -> float | None:
    find_users_code(verb, config)
    # Tracing makes millions of objects, which Python would otherwise search for cycles.
    gc.set_threshold(100_000)
    keep_cpu_backend()
    # One at a time, as pandas and matplotlib are slow to import.
    return importlib.import_module(f"{__package__}.{verb}").run(config)


def in_fresh_process(verb: str, config: Config, *, quiet: bool = False) -> Outcome:
    """A device's peak counter cannot be reset, so each measured job needs a process of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        request, reply = Path(scratch, "request.json"), Path(scratch, "reply.json")
        request.write_text(json.dumps([verb, config, sys.path]))
        code = f"from {__name__} import serve; serve()"
        command = [sys.executable, "-P", "-c", code, request, reply]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL if quiet else None) as child:
            status = _wait(child)
        if reply.exists():
            return Outcome(**json.loads(reply.read_text()))
    cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return Outcome(f"The job {cause}." if status else None)


def _wait(child: subprocess.Popen) -> int:
    """Wait for `child`. If we are told to stop, it gets to save its state first."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return child.wait()
    except KeyboardInterrupt:
        # A terminal has sent Ctrl-C to the child too, and a second signal would cut its save short.
        try:
            child.wait(timeout=5)
        except subprocess.TimeoutExpired:
            child.terminate()
        raise
    except SystemExit:
        child.terminate()
        raise
    finally:
        child.wait()
        signal.signal(signal.SIGTERM, previous)


@plain_cautions()
def serve() -> None:
    """The fresh process."""
    request, reply = map(Path, sys.argv[1:])
    verb, config, sys.path[:] = json.loads(request.read_text())
    try:
        reply.write_text(json.dumps({"score": run(verb, config)}))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        text = message(error)
        minimum = error.minimum_bytes if isinstance(error, BudgetError) else None
        outcome = Outcome(text or f"{type(error).__name__}: {error}", minimum)
        reply.write_text(json.dumps(dataclasses.asdict(outcome)))
        if text is None:
            raise
        sys.exit(1)
