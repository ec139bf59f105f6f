"""`node-train report`."""

from pathlib import Path

from ..report import write_report
from .experiment import Config


def run(config: Config) -> None:
    if config["run_dir"] is None:
        raise ValueError("Name the run or sweep to report on: run_dir=DIR.")
    page, findings = write_report(Path(str(config["run_dir"])).expanduser())
    print(*findings, f"Wrote {page}", sep="\n")
