"""The package's logger. It prints to stderr until the program configures logging."""

import logging
import sys


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("lightning_distrain")
log.setLevel(logging.INFO)
log.addHandler(_Fallback())
