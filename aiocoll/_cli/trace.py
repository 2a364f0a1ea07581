"""`aiocoll trace`: merges the files that AIOCOLL_TRACE left, and names the straggler."""

import sys
import time
from pathlib import Path
from typing import Any

from .._base.values import printable
from .._diagnostics import trace_file
from .._diagnostics.stragglers import findings
from .._diagnostics.timeline import began, chrome_trace, sort_into_jobs
from ..errors import Error
from .arguments import bounded

MERGED_NAME = "timeline.json"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "trace",
        help="merge a job's traces, and name the straggler",
        description="Merge the traces that ranks wrote with AIOCOLL_TRACE=DIR into one file that Perfetto opens, and "
        "name the one rank that kept the others waiting. Each job in DIR is reported alone, and drawn from time zero.",
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="every *.json in it but the output must be a trace")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"default: DIR/{MERGED_NAME}")
    parser.add_argument("--job", type=bounded(1, sys.maxsize), metavar="N", help="only the Nth oldest job in DIR")
    parser.set_defaults(handler=lambda args: _merge(args.directory, args.output, args.job))


def _merge(directory: Path, output: Path | None, only: int | None) -> int:
    if not directory.is_dir():
        raise Error(f"{directory} is not a directory. Name the one that AIOCOLL_TRACE named.")
    paths = sorted(path for path in directory.glob("*.json") if path.name != MERGED_NAME)
    records = {path.resolve(): record for path in paths if (record := trace_file.read(path))}
    if not records:
        raise Error(f"{directory} holds no traces. Run the job with AIOCOLL_TRACE={directory}.")
    if (output := output or directory / MERGED_NAME).resolve() in records:
        raise Error(f"{output} is a rank's trace. Choose another name for the output.")
    if output.exists() and not output.is_file():  # saving would replace it, were it even a device
        raise Error(f"{output} is not a regular file. Choose another name for the output.")
    jobs = dict(enumerate(sort_into_jobs(list(records.values())), 1))
    if (count := len(jobs)) < (only or 1):
        raise Error(f"there is no job {only}: {directory} holds {count}.")
    if only:
        jobs = {only: jobs[only]}
    lines = []
    for number, job in jobs.items():
        lines.append(f"job {number} of {count}, begun {time.strftime('%F %T %Z', time.localtime(began(job)))}")
        lines += map(printable, findings(job))
    print(*lines, sep="\n")
    try:
        trace_file.save(chrome_trace(jobs, lines), output.resolve())
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {output}: {getattr(error, 'strerror', error)}. Choose a file with -o.") from None
    print(f"Wrote {output}: open it at https://ui.perfetto.dev.")
    return 0
