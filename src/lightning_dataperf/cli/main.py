"""Arguments and exit codes of the `dataperf` command. Commands are imported lazily, to keep start-up fast."""

import argparse
import math
import os
import sys
from pathlib import Path
from typing import Any

import lightning_dataperf
from lightning_dataperf.util.log import BadInput, printable


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal's encoding lacks.
    try:
        code = _dispatch(options)
        sys.stdout.flush()
        return code
    except BadInput as error:
        print(f"dataperf: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As with `| head`. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dataperf", description=lightning_dataperf.__doc__)
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, usage=usage, allow_abbrev=False)

    demo = command("demo", "Train a small model on photographs, stock and with each speed-up, and compare the runs.")
    demo.add_argument("--images", type=Path, metavar="DIR", help="your own pictures (default: scikit-image's)")
    demo.add_argument("--seconds", type=_positive, default=25.0, help="how long the stock run lasts (default: 25)")

    usage = "dataperf run [OPTIONS] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]"
    run = command("run", "Run a training script unedited, and say what it waits for.", usage=usage)
    run.add_argument("--fast", action="store_true", help="also load the same bytes in less CPU time")
    run.add_argument("--tune", action="store_true", help="also tune each loader's workers, with or without a Trainer")
    run.add_argument("--ray", metavar="ADDRESS", help="let --tune load on a running Ray cluster: auto, or HOST:PORT")
    run.add_argument("--cache", action="store_true", help="also keep what is decoded, for later epochs and runs")
    run.add_argument("--cache-dir", metavar="DIR", help="where --cache writes (default: ~/.cache/lightning-dataperf)")
    run.add_argument("--cache-size", metavar="SIZE", help="its limit, as in 50GB (default: half of the free space)")
    run.add_argument("--dirpath", metavar="DIR", help="where the report goes (default: the trainer's log folder)")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, then its arguments")
    run.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script or any command, and arguments"
    )

    saved = "a dataperf.json, a log folder that holds one, or a folder of saved stages"
    report = command("report", "Show a saved run.")
    report.add_argument("run", nargs="?", metavar="RUN", help=saved)
    report.add_argument("--html", nargs="?", const="", metavar="FILE", help="write a page (default: beside the report)")

    compare = command("compare", "Show saved runs side by side, each against the first.")
    compare.add_argument("runs", nargs="+", metavar="RUN", help=saved)
    compare.add_argument("--fail-on-regression", action="store_true", help="exit with 1 if a later run is slower")
    about = "the least change to mark, in percent of a step (default: 10)"
    compare.add_argument("--tolerance", type=_positive, default=10.0, metavar="PERCENT", help=about)
    about = "for stages: exit with 1 if an output correlates less than this with the first attempt's"
    compare.add_argument("--min-pcc", type=_correlation, metavar="PCC", help=about)
    compare.add_argument("--html", metavar="FILE", help="for stages: also write a page")

    cache = command("cache", "List or delete the decode cache, CachedDataset's caches, and the indexes.")
    cache.add_argument("action", choices=("list", "clear"))
    cache.add_argument("names", nargs="*", metavar="NAME", help="the caches to clear (default: all)")
    cache.add_argument("--cache-dir", metavar="DIR", help="the `cache_dir` (default: ~/.cache/lightning-dataperf)")

    index = command("index", "Index videos ahead, so that DALIVideoDataModule starts at once.")
    index.add_argument("sources", nargs="+", metavar="SOURCE", help="a file list, or a folder of videos")
    index.add_argument("--columns", metavar="NAMES", help='a name for each column of a list, as in "path labels"')
    index.add_argument("--path-pattern", metavar="PATTERN", help='makes paths from columns, as in "{label}/{id}.mp4"')
    index.add_argument("--cache-dir", metavar="DIR", help="the `cache_dir` (default: ~/.cache/lightning-dataperf)")
    return parser


def _dispatch(options: argparse.Namespace) -> int:
    if options.command == "demo":
        from lightning_dataperf.cli.photographs import gather

        with gather(options.images) as paths:  # Before the slow imports, so that a wrong folder is refused at once.
            from lightning_dataperf.cli import demo

            return demo.run(paths, options.seconds, everyday=options.images is None)
    if options.command == "run":
        from lightning_dataperf.cli.run.launch import launch

        launch(options)
    if options.command == "cache":
        from lightning_dataperf.cli import cache

        return (cache.show if options.action == "list" else cache.clear)(options.cache_dir, options.names)
    if options.command == "index":
        from lightning_dataperf.cli import index

        return index.build(options.sources, options.cache_dir, options.columns, options.path_pattern)
    from lightning_dataperf.cli import saved

    if options.command == "report":
        return saved.report(options.run, options.html)
    tolerance = options.tolerance / 100
    return saved.compare(options.runs, options.fail_on_regression, tolerance, options.min_pcc, options.html)


class _VersionAction(argparse.Action):
    """`--version`, which looks up the installed version only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
        print(lightning_dataperf.__version__)
        parser.exit()


def _correlation(text: str) -> float:
    if _positive(text) > 1:
        raise argparse.ArgumentTypeError(f"must be 1 or less, as 0.99 is; got {text!r}")
    return _positive(text)


def _positive(text: str) -> float:
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0; got {text!r}")
    return number
