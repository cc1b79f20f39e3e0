"""``distrain``: makes a token, and shows or stops a running job."""

import argparse
import json
import sys
import time
from contextlib import closing, suppress
from urllib.parse import urlsplit

from lightning_distrain.app import status_text
from lightning_distrain.app.job_client import JobClient
from lightning_distrain.errors import CommunicationError, DistrainError
from lightning_distrain.tunnel import frames, tokens

_WATCH_SECONDS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def main() -> None:
    arguments = _parser().parse_args()
    if arguments.command == "token":
        return print(tokens.new())
    try:
        with suppress(KeyboardInterrupt), closing(JobClient(*arguments.place)) as job:
            if arguments.command == "stop":
                _stop(job)
            else:
                _show(job, arguments.watch, arguments.json)
    except DistrainError as error:
        sys.exit(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="distrain", description="Make a token, or show or stop a running job.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("token", help=f"print a new token, for {tokens.VARIABLE}")
    status = commands.add_parser("status", help="show a job's hosts and its progress")
    stop = commands.add_parser("stop", help="end a job with a checkpoint")
    for command in (status, stop):
        command.add_argument("place", type=_place, metavar="HOST:PORT", help="a host of the job, and its MASTER_PORT")
    status.add_argument("--watch", action="store_true", help="keep it up to date, until the job ends")
    status.add_argument("--json", action="store_true", help="print JSON, on one line")
    return parser


def _place(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.port and parts.hostname.encode("idna"):
            return parts.hostname, parts.port
    raise argparse.ArgumentTypeError(f"expected a host and a port, as in first:29500 or [fd00::1]:29500, got {text}")


def _show(job: JobClient, keeps_watching: bool, as_json: bool) -> None:
    status = job.status()
    while True:
        clear = _CLEAR_SCREEN * (keeps_watching and sys.stdout.isatty())
        print(json.dumps(status) if as_json else f"{clear}{status_text.of(status)}\n", flush=True)
        if not keeps_watching:
            return
        time.sleep(_WATCH_SECONDS)
        try:
            status = job.status()
        except CommunicationError as error:
            return print(f"The job has ended, or is out of reach. {error}", file=sys.stderr)


def _stop(job: JobClient) -> None:
    if job.request_stop()["state"] not in ("stopping", "ended"):
        sys.exit(
            "The job cannot write a checkpoint now, so it goes on. It has not begun to train, or it is a hand-written "
            "loop without min_workers and restore(state)."
        )
    print("The job stops after its current step, or under local steps after its period.", flush=True)
    if (last := job.wait_for_end()) is None or last["checkpoint"] is None:
        sys.exit("The job has ended without reporting a checkpoint. Its hosts' output says why.")
    place = "{path} on {host}".format(**last["checkpoint"])
    print(frames.plain(f"It has stopped at step {last['step']}. The checkpoint is {place}."))
