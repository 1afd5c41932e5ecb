"""Arguments and exit codes of the `dataperf` command."""

import argparse
import math
import sys
from pathlib import Path

import lightning_dataperf
from lightning_dataperf.cli.photographs import BadInput, gather
from lightning_dataperf.core.log import printable


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dataperf", description=lightning_dataperf.__doc__)
    parser.add_argument("--version", action="version", version=lightning_dataperf.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    about = "Train a small model on photographs twice, stock and then tuned, and compare the runs."
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--images", type=Path, metavar="DIR", help="your own pictures (default: scikit-image's)")
    demo.add_argument("--seconds", type=_seconds, default=25.0, help="how long the stock run lasts (default: 25)")
    options = parser.parse_args(argv)
    try:
        with gather(options.images) as paths:  # Before the slow imports, so that a wrong folder is refused at once.
            from lightning_dataperf.cli.demo import run

            return run(paths, options.seconds)
    except BadInput as error:
        print(f"dataperf: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0; got {text!r}")
    return seconds
