"""Requests to stop. Before the loop they raise at once; inside it they wait for the step to end."""

import _thread
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from leanloop.system.errors import Interrupted, Stop

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
owns_process = False  # true under the command line; false in someone else's program


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> ExitStack:
    """Closing the result puts the earlier handlers back."""
    undo = ExitStack()
    for number in STOP_SIGNALS if is_main_thread() else ():  # no other thread can have handlers
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as nohup asks
            undo.callback(signal.signal, number, signal.signal(number, handler))
    return undo


@contextmanager
def postponing_stop_signals() -> Iterator[None]:
    """For code that must not be interrupted. A mask is not enough: another thread would get it."""
    arrived: list[int] = []
    try:
        with handle_stop_signals(lambda number, frame: arrived.append(number)):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def outlast_stop_signals() -> None:
    """For a worker. A program that it starts would inherit a blocked or an ignored signal."""
    worker = os.getpid()

    def ignore(number: int, frame: FrameType | None) -> None:
        if os.getpid() != worker:
            _act_as_a_forked_child(number)

    handle_stop_signals(ignore)
    if sys.platform != "win32":
        for number in STOP_SIGNALS:
            signal.siginterrupt(number, False)  # or a C library's read would fail
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _act_as_a_forked_child(number: int) -> None:
    """It has inherited its parent's handlers, but `terminate()` must still end it."""
    if number == signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def exit_on_signals() -> None:
    """For start-up: there is nothing to save yet, and raising inside an import can crash it."""

    def leave(number: int, frame: FrameType | None) -> None:
        _exit_at_once(b"Stopped while starting. Run the same command again.\n")

    global owns_process
    owns_process = True
    handle_stop_signals(leave)


def _exit_at_once(message: bytes) -> None:
    with suppress(OSError):  # the terminal may be gone
        os.write(2, message)
    os._exit(Interrupted.exit_code)


class StopRequests:
    def __init__(self) -> None:
        self.received: str | None = None
        self.can_wait: Callable[[], bool] = lambda: False
        self.raised: Interrupted | None = None
        self._first_at = 0.0
        self._emergency: Stop | None = None
        self._is_withdrawn = self._is_postponed = False
        self._is_in_main_thread, self._pid = is_main_thread(), os.getpid()

    @contextmanager
    def listening(self) -> Iterator["StopRequests"]:
        try:
            with handle_stop_signals(self._handle):
                yield self
        except Exception:
            if self.raised:  # a signal can raise at any line, and may break a library's clean-up
                raise self.raised from None
            raise

    @property
    def interruption(self) -> Interrupted:
        return Interrupted(f"Stopped by {self.received or 'a signal to another rank'}.")

    def abort(self, reason: Stop) -> None:
        """From another thread: raise `reason` in the main one, even inside a step."""
        self._emergency, self._is_withdrawn = reason, False
        if self._is_in_main_thread:  # any other thread can only be stopped between steps
            _thread.interrupt_main()

    def repeat_abort(self) -> None:
        """If it came at a moment when it could not be raised."""
        if self._is_postponed and not self._is_withdrawn:
            self._is_postponed = False
            _thread.interrupt_main()

    def withdraw_abort(self) -> None:
        """For a main thread that has failed by itself meanwhile."""
        self._is_withdrawn = True
        if self._is_postponed:
            self._emergency, self._is_postponed = None, False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            _act_as_a_forked_child(number)
            return
        if emergency := self._emergency:
            if not self._is_withdrawn and _is_in_finalizer(frame):
                self._is_postponed = True
                return
            self._emergency = None
            if self._is_withdrawn:
                return
            raise emergency
        if self.received is None:
            self.received, self._first_at = signal.Signals(number).name, time.monotonic()
            if not self.can_wait():
                self.raised = self.interruption
                raise self.raised
            if number == signal.SIGINT:
                with suppress(OSError):
                    os.write(2, b"\nStopping at the next step. A second Ctrl-C does not wait.\n")
        elif number == signal.SIGINT and not self._is_echo():
            if not owns_process:
                raise KeyboardInterrupt
            _exit_at_once(b"\nStopped at once, without saving.\n")

    def _is_echo(self) -> bool:
        # A launcher passes on the Ctrl-C that the terminal has already sent to its whole group.
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        return launched and time.monotonic() - self._first_at < 5


def _is_in_finalizer(frame: FrameType | None) -> bool:
    """There, Python would print an exception and go on."""
    return any(each.f_code.co_name == "__del__" for each, _ in traceback.walk_stack(frame))


@contextmanager
def ignoring_child_exits() -> Iterator[None]:
    """torch's SIGCHLD handler would raise a worker's death at any line, even inside a save."""
    if sys.platform == "win32" or not is_main_thread():
        yield
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
