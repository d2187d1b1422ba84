"""How a command ends when it cannot finish: with one line, and after its clean-up has run."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mattekd.errors import describe


def stop_signals() -> list[signal.Signals]:
    """Return the signals that ask a command to end. Under nohup, SIGHUP is not one of them."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if nohup else [signal.SIGHUP])]


@contextmanager
def ending_at_once() -> Iterator[None]:
    """Let a signal end the process outright, in native code that would never let a handler run."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def one_line_failures() -> Iterator[None]:
    """End the process with one line on a signal, or on an error that the user can act on.

    A signal unwinds the stack as Ctrl-C does, so that half-written files are removed. An error
    that `describe` does not know is a fault of mattekd's, and keeps its traceback.
    """
    received: list[signal.Signals] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(signal.Signals(number))
        # Schedulers repeat their signal, which must not cut the clean-up short.
        if number == signal.SIGINT or not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    before = {number: signal.signal(number, unwind) for number in stop_signals()}
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        # A library that is interrupted while it loads may raise anything in its place.
        if received or isinstance(error, KeyboardInterrupt):
            cause = received[0] if received else signal.SIGINT
            with suppress(OSError):  # After SIGHUP there may be no terminal.
                print(f"mattekd: stopped by {cause.name}.", file=sys.stderr)
            sys.exit(128 + cause)
        if (message := describe(error)) is None:
            raise
        sys.exit(f"mattekd: error: {message}")
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is unwind:
                signal.signal(number, handler)
