"""Shows this package, and no other, the standard library of Windows or macOS.

It hides names that Python lacks on that system. The kernel, the file system, torch and gloo's transport remain Linux's.
"""

import builtins
import re
import sys

import torch.distributed as dist

_ONLY_LINUX = {
    "os": r"sched_(?!yield|get_priority).*|SCHED_BATCH|O_TMPFILE|pipe2|posix_fallocate|waitid",
    "signal": r"sigwaitinfo|sigtimedwait",
    "select": r"epoll",
    "socket": r"TCP_CONGESTION|TCP_KEEPIDLE|AF_PACKET",
}
_ONLY_POSIX = {
    "os": r"fork|register_at_fork|killpg|gete?[ug]id|[gs]etsid|sched_.*|O_NONBLOCK|O_CLOEXEC|W[A-Z]+|uname",
    "signal": r"SIG(KILL|USR.|STOP|CONT|HUP|PIPE|ALRM|CHLD|QUIT|_BLOCK)|pthread_.*|alarm|setitimer",
    "select": r"poll|POLL.*",
    "socket": r"AF_UNIX|MSG_DONTWAIT|SO_REUSEPORT",
}
_POSIX_MODULES = ("fcntl", "resource", "pwd", "grp", "termios")


class _Shown:
    def __init__(self, module, hidden="", **changed):
        object.__setattr__(self, "_parts", (module, hidden, changed))

    def __getattribute__(self, name):
        module, hidden, changed = object.__getattribute__(self, "_parts")
        if re.fullmatch(hidden, name):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return changed[name] if name in changed else getattr(module, name)

    def __setattr__(self, name, value):
        setattr(object.__getattribute__(self, "_parts")[0], name, value)


def pretend(platform):
    """Call it before this package is imported."""
    assert "lightning_distrain" not in sys.modules
    is_windows, real_import = platform == "win32", builtins.__import__
    shown = {"sys": _Shown(sys, platform=platform)}
    for name, hidden in _ONLY_LINUX.items():
        # In a virtual environment on Windows, a script's parent is a small program that started the real Python.
        changed = {"getppid": lambda: -1} if is_windows and name == "os" else {}
        shown[name] = _Shown(real_import(name), f"{hidden}|{_ONLY_POSIX[name]}" if is_windows else hidden, **changed)

    def import_there(name, importer=None, *rest, **options):
        if (importer or {}).get("__name__", "").startswith("lightning_distrain"):
            if is_windows and name in _POSIX_MODULES:
                raise ModuleNotFoundError(name)
            if name in shown:
                return shown[name]
        return real_import(name, importer, *rest, **options)

    builtins.__import__ = import_there
    if is_windows:
        make = dist.TCPStore.__init__

        def make_without_libuv(store, *args, use_libuv=True, **options):
            assert not use_libuv, "torch's store has no libuv on Windows"
            make(store, *args, use_libuv=False, **options)

        dist.TCPStore.__init__ = make_without_libuv
