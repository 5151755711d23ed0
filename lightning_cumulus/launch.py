"""What surrounds a call of `Trainer.fit`: signals from its first instant, and the exit status through any launcher."""

import atexit
import inspect
import logging
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.multiprocessing.spawn import ProcessExitedException

from cumulus.errors import CumulusError
from cumulus.integrations.lightning import TRAINER
from cumulus.process import signals
from cumulus.process.patches import patched
from cumulus.runs.attempt import PREEMPTED_EXIT_CODE
from cumulus.runs.standalone.script import Script
from cumulus.training import attachment
from cumulus.training.marks import FitMarks
from cumulus.training.state.outline import is_library
from cumulus.training.stopping import announce_stop, exit_preempted
from lightning_cumulus.adapter import Internals, check_version, intercept_fits
from lightning_cumulus.fit import Fit, FitRequest, check_strategy
from lightning_cumulus.marks import marks_of
from lightning_cumulus.options import Options
from lightning_cumulus.saving import Stopped

_INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT
_SECONDS_FOR_RANKS_TO_EXIT = 20

logger = logging.getLogger("cumulus")
_script = Script()


class Supervised:
    """The part of the callback that this module needs."""

    options = Options()
    is_supervised = False
    last_checkpoint: str | None = None
    """After a fit, the path or URL of its final checkpoint."""


def intercept() -> None:
    """From now on the fits of each Lightning package that has been imported come by here."""
    intercept_fits(around_fit)


def around_fit(launch: Callable[..., Any], trainer: Any, function: Any, *arguments: Any, **options: Any) -> Any:
    """Calls other than `fit` pass through unchanged. So do trainers without the callback, except in a job."""
    if trainer.state.fn != "fit":
        return launch(trainer, function, *arguments, **options)
    module, has_callback = arguments[0], hasattr(trainer.strategy, "default_callback") or bool(_callbacks(trainer))
    attaches = not has_callback and attachment.is_wanted()
    kind = type(module).__qualname__  # FSDP2 gives the module another class.
    may_be_ours = has_callback or attaches or not is_library(module.configure_callbacks)
    with ExitStack() as stack:
        try:
            if attaches:
                _check_attachable(trainer)
            internals = Internals(trainer, stack)
            marks = _take_marks(internals, *arguments) if may_be_ours and not internals.is_trial() else None
        except Exception as error:
            if not attaches:
                raise
            _decline(error)
            internals = None
        if internals is None:
            return launch(trainer, function, *arguments, **options)
        if marks is not None and (has_callback or attaches):
            stack.enter_context(signals.held_back())
            if internals.spawns_ranks():
                stack.enter_context(_relaying_to_spawned_ranks(trainer.strategy.launcher))
        on_rank = partial(_fit_on_rank, trainer, function, _script, marks, attaches)
        result = launch(trainer, on_rank, *arguments, **options)
        if not internals.is_trial() and not isinstance(result, Stopped):
            _script.finished_fits[kind] += 1
            _script.finished_summaries += [marks.summary()] if marks else []
    if isinstance(result, Stopped):
        exit_preempted()
    return result


def _callbacks(trainer: Any) -> list[Supervised]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Supervised)]


def _check_attachable(trainer: Any) -> None:
    attachment.check_not_detached()
    check_version(trainer)
    check_strategy(Internals(trainer, ExitStack()), Options())


def _decline(error: Exception) -> None:
    """The script never asked for the callback, so its fit goes on without."""
    attachment.decline(TRAINER, str(error) or repr(error))


def _take_marks(internals: Internals, module: Any, train: Any, _: Any, datamodule: Any, *rest: Any) -> FitMarks:
    if isinstance(train, internals.lightning().LightningDataModule):
        train, datamodule = None, train
    return marks_of(internals.trainer, module, internals.flattened(train), datamodule, _script.finished_summaries)


def _fit_on_rank(
    trainer: Any, function: Callable[..., Any], script: Script, marks: FitMarks | None, attaches: bool, *arguments: Any
) -> Any:
    """Returns `Stopped` instead of raising it, since Lightning would report any exception as a failure."""
    with ExitStack() as stack:
        internals = Internals(trainer, stack)
        *data, ckpt_path, weights_only = arguments
        start = ckpt_path or internals.given_ckpt_path()
        request = FitRequest(script, marks, start, weights_only) if marks else None
        rank = _Rank(internals, stack, request, attaches=attaches)
        if request and ckpt_path == "hpc" and not internals.has_hpc_checkpoint():
            ckpt_path = None  # We save in place of Lightning's handler, so it would never find one.
        try:
            result = function(*data, ckpt_path, weights_only)
            rank.finish()
        except Stopped as stopped:
            return rank.stop(stopped)
        except BaseException as error:
            rank.fail(error)
            raise
    return result


class _Rank:
    def __init__(self, internals: Internals, stack: ExitStack, request: FitRequest | None, *, attaches: bool) -> None:
        """There is no `request` for a trial, or for a fit that is none of ours."""
        self._internals, self._stack, self._request, self._attaches = internals, stack, request, attaches
        self.fit: Fit | None = None
        internals.once_callbacks_are_known(self._take_over)

    def fail(self, error: BaseException) -> None:
        if self.fit is None:
            return
        self.fit.fail(error)
        if self._attaches and self.fit.is_restoring and isinstance(error, Exception):
            attachment.detach_for_good(error)
            exit_preempted()

    def finish(self) -> None:
        if self.fit is not None and self.fit.saving is not None:
            # After a signal the rest of the script will not get to run, so the run is not over.
            self.fit.saving.stop_if_asked("finished")
            self.fit.finish()
            self._callback.last_checkpoint = self.fit.last_checkpoint()
            self.fit.leave_ranks()

    def stop(self, stopped: Stopped) -> Stopped:
        assert self.fit is not None
        internals, by_keyboard = self._internals, stopped.number == signal.SIGINT
        if started := internals.release_started_ranks():
            atexit.register(_outlive, started)
        self.fit.stop(stopped.number)
        self.fit.leave_ranks()
        if (bar := internals.trainer.progress_bar_callback) is not None:
            bar.on_exception(internals.trainer, internals.trainer.lightning_module, stopped)
        self._call_earlier_handler(stopped.number)
        if self.fit.ranks.is_first:
            requeue = self._callback.options.requeue
            announce_stop(stopped.number, stopped.step, is_scheduled=self.fit.opened.is_scheduled, requeue=requeue)
        internals.abandon()
        if internals.spawns_ranks():
            self._stack.close()
            signals.ignore_all()
            raise SystemExit(_INTERRUPTED_EXIT_CODE if by_keyboard else PREEMPTED_EXIT_CODE)
        if by_keyboard:
            raise KeyboardInterrupt from None
        return stopped

    def _call_earlier_handler(self, number: int) -> None:
        """A launcher's or the script's, say to upload or to requeue. It runs once the checkpoint is safe."""
        handler = self._earlier_handlers.get(number)
        is_ours = isinstance(getattr(handler, "__self__", None), signals.PreemptionFlag)
        if number == signal.SIGINT or is_ours or not callable(handler):
            return
        try:
            with suppress(SystemExit):  # The exit status must still tell of the preemption.
                handler(number, inspect.currentframe())
        except Exception:
            logger.exception("The earlier handler of %s failed.", signal.Signals(number).name)

    def _take_over(self) -> None:
        internals, trainer = self._internals, self._internals.trainer
        if not _callbacks(trainer) and hasattr(trainer.strategy, "default_callback"):
            internals.add_callback(trainer.strategy.default_callback())
        if len(callbacks := _callbacks(trainer)) > 1:
            raise CumulusError("The trainer has more than one CumulusCallback. Give all options to a single one.")
        self._attaches &= not callbacks  # The module may have brought one.
        if not (callbacks or self._attaches) or not (self._request or internals.is_trial()):
            return
        # One that attaches stays out of `trainer.callbacks`, which a script may index, count or pickle.
        self._callback = callbacks[0] if callbacks else Supervised()
        self._callback.is_supervised = True
        self._stack.callback(setattr, self._callback, "is_supervised", False)
        if self._request is None:
            return
        check_version(trainer)
        check_strategy(internals, self._callback.options)
        numbers = {*signals.STOP_SIGNALS, *filter(None, [internals.requeue_signal()])}
        self._earlier_handlers = {int(number): signal.getsignal(number) for number in numbers}
        self._flag = signals.StopFlag(numbers)
        if not self._flag.install():
            logger.warning("`fit` is not on the main thread, so it saves periodically but not on a signal.")
        self._stack.callback(self._flag.uninstall)
        signals.let_through()
        internals.disable_signal_handling()
        internals.once_ranks_have_met(self._open)

    def _open(self) -> None:
        assert self._request is not None
        try:
            self.fit = Fit(self._internals, self._callback.options, self._flag, self._request, attached=self._attaches)
        except Exception as error:
            if not self._attaches:
                raise
            _decline(error)
            self._stack.close()
            if self._flag.received:
                signal.raise_signal(self._flag.received)
        else:
            if self._attaches and self.fit.ranks.is_first and not self._request.script.finished_summaries:
                attachment.announce(TRAINER)


def _outlive(ranks: list["subprocess.Popen[bytes]"]) -> None:
    """The process that started the other ranks ends last, so that its exit means that the GPUs are free."""
    # They destroy an NCCL group as they exit, and that waits for this rank to do so too.
    if dist.is_initialized() and dist.get_backend() == "nccl":
        dist.destroy_process_group()
    deadline = time.monotonic() + _SECONDS_FOR_RANKS_TO_EXIT
    for process in ranks:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


@contextmanager
def _relaying_to_spawned_ranks(launcher: Any) -> Iterator[None]:
    """The parent of spawned or forked ranks passes signals down, and their exit status up."""
    resource_tracker.ensure_running()  # Starting it lets signals through, which the ranks must not inherit.
    with ExitStack() as stack:

        def start_processes(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            context = original(*arguments, **options)
            launcher.procs = context.processes
            with suppress(ValueError):  # Not on the main thread.
                for number in signals.STOP_SIGNALS:
                    previous = signal.signal(number, lambda received, _: launcher.kill(received))
                    stack.callback(signal.signal, number, previous)
            signals.let_through()
            stack.enter_context(patched(context, "join", _join))
            return context

        stack.enter_context(patched(torch.multiprocessing, "start_processes", start_processes))
        try:
            yield
        except Stopped:
            exit_preempted()


def _join(original: Callable[[], bool]) -> bool:
    try:
        return original()
    except ProcessExitedException as error:
        if error.exit_code == PREEMPTED_EXIT_CODE:
            raise Stopped(signal.SIGTERM, None) from None
        if error.exit_code == _INTERRUPTED_EXIT_CODE:
            raise KeyboardInterrupt from None
        raise
