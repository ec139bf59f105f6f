"""The `node-train` command. It stands outside the package so that it can speak before JAX loads."""

import gc
import sys
import threading

_QUIET_S, _INTERVAL_S = 1.5, 7.0


def main() -> None:
    words, is_loaded = sys.argv[1:], threading.Event()

    def speak() -> None:
        wait_s = _QUIET_S
        while not is_loaded.wait(wait_s):
            print("Loading JAX.", file=sys.stderr, flush=True)
            wait_s = _INTERVAL_S

    is_quiet = {"-h", "--help", "progress=false"}.intersection(words)
    if words[:1] in (["train"], ["plan"], ["sweep"]) and not is_quiet:
        threading.Thread(target=speak, daemon=True).start()
    # What is imported stays, so the collector need not look at it, now or while JAX traces.
    gc.disable()
    from node_train import cli

    gc.freeze()
    gc.enable()
    is_loaded.set()
    cli.main()
