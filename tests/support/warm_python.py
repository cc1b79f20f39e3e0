"""Runs scripts in forks of an interpreter that has imported Lightning, which takes a fresh one most of a test's time.

It reads one order from each line of its input, and answers with the script's process id. The script imports this
package itself, and ends as any interpreter does. So do the workers that it starts, which are its own children.
"""

import gc
import inspect
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from itertools import dropwhile
from pathlib import Path

import hydra  # noqa: F401
import lightning  # noqa: F401


def serve():
    """Returns only in a new process, with its order."""
    for line in sys.stdin:
        if waiter := os.fork():
            os.waitpid(waiter, 0)
            continue
        if os.fork():
            os._exit(0)
        order = json.loads(line)
        if script := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(script, 0)[1])
            Path(order["status"] + ".part").write_text(str(status))
            os.rename(order["status"] + ".part", order["status"])
            os._exit(0)
        os.setsid()
        print(os.getpid(), flush=True)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(order["log"], os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return order
    sys.exit()


def leave_blanks(count):
    """Children that wait to become workers. Returns only in this process, with None, or in a worker, with its order."""
    blanks = []
    for _ in range(count):
        theirs, ours = os.pipe()
        if not (pid := os.fork()):
            for pipe in (ours, *(pipe for _, pipe in blanks)):
                os.close(pipe)
            try:
                with open(theirs) as orders:
                    return json.loads(orders.readline())
            except BaseException:
                os._exit(0)
        os.close(theirs)
        blanks.append((pid, ours))
    execute = subprocess.Popen._execute_child

    def execute_in_a_blank(process, command, executable, preexec, close_fds, pass_fds, cwd, env, *rest):
        if not blanks or command[0] not in (sys.executable, "distrain-train") or preexec or pass_fds:
            return execute(process, command, executable, preexec, close_fds, pass_fds, cwd, env, *rest)
        (process.pid, pipe), process._child_created = blanks.pop(), True
        new_session = rest[list(inspect.signature(execute).parameters)[8:].index("start_new_session")]
        script = [] if command[0] == sys.executable else [shutil.which(command[0])]
        order = {"arguments": [*script, *command[1:]], "cwd": cwd or os.getcwd(), "variables": dict(env)}
        with open(pipe, "w") as orders:
            print(json.dumps(order | {"leads_session": new_session}), file=orders)
        return None

    subprocess.Popen._execute_child = execute_in_a_blank
    return None


def run(order):
    if order.get("leads_session"):
        os.setsid()
    os.environ.clear()
    os.environ.update(order["variables"])
    os.chdir(order["cwd"])
    sys.argv = list(dropwhile(lambda argument: argument.startswith("-"), order["arguments"]))
    sys.path[0] = os.path.dirname(sys.argv[0])
    sys.path.insert(1, os.path.dirname(__file__))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.freeze()
    first = serve()
    run(leave_blanks(first["blanks"]) or first)
