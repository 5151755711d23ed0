"""What surrounds a call of `Trainer.fit`: signals from its first instant, and the exit status through any launcher."""

import atexit
import logging
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing
from torch.multiprocessing.spawn import ProcessExitedException

from cumulus.errors import CumulusError
from cumulus.process import signals
from cumulus.runs.attempt import PREEMPTED_EXIT_CODE
from cumulus.runs.standalone.script import Script
from cumulus.training.requeue import requeue_slurm_job
from lightning_cumulus.adapter import Internals, check_version, patched
from lightning_cumulus.fit import Fit, check_strategy
from lightning_cumulus.options import Options
from lightning_cumulus.saving import Stopped

_INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT
_SECONDS_FOR_RANKS_TO_EXIT = 20

logger = logging.getLogger("cumulus")
_script = Script()


class Supervised:
    """The part of the callback that this module needs."""

    options: Options
    fit: Fit | None = None
    is_supervised = False
    last_checkpoint: str | None = None
    """After a fit, the path or URL of its final checkpoint."""


def around_fit(launch: Callable[..., Any], trainer: Any, function: Any, *arguments: Any, **options: Any) -> Any:
    """Trainers without the callback, and calls other than `fit`, pass through unchanged."""
    if trainer.state.fn != "fit":
        return launch(trainer, function, *arguments, **options)
    with ExitStack() as stack:
        internals, kind = Internals(trainer, stack), type(arguments[0]).__qualname__
        is_ours = hasattr(trainer.strategy, "default_callback") or _callbacks(trainer)
        if is_ours and not internals.is_trial():
            stack.enter_context(signals.held_back())
            if internals.spawns_ranks():
                stack.enter_context(_relaying_to_spawned_ranks(trainer.strategy.launcher))
        result = launch(trainer, partial(_fit_on_rank, trainer, function, _script), *arguments, **options)
        if not internals.is_trial() and not isinstance(result, Stopped):
            _script.finished_fits[kind] += 1
    if isinstance(result, Stopped):
        _exit_preempted()
    return result


def _callbacks(trainer: Any) -> list[Supervised]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Supervised)]


def _fit_on_rank(trainer: Any, function: Callable[..., Any], script: Script, *arguments: Any) -> Any:
    """Returns `Stopped` instead of raising it, since Lightning would report any exception as a failure."""
    with ExitStack() as stack:
        rank = _Rank(Internals(trainer, stack), stack, script, arguments)
        try:
            result = function(*arguments)
            rank.finish()
        except Stopped as stopped:
            return rank.stop(stopped)
        except BaseException as error:
            if rank.fit is not None:
                rank.fit.fail(error)
            raise
    return result


class _Rank:
    def __init__(self, internals: Internals, stack: ExitStack, script: Script, arguments: tuple[Any, ...]) -> None:
        self._internals, self._stack, self._script, self._arguments = internals, stack, script, arguments
        self.fit: Fit | None = None
        internals.once_callbacks_are_known(self._take_over)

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
        if self.fit.ranks.is_first:
            self._announce(stopped)
        internals.abandon()
        if internals.spawns_ranks():
            self._stack.close()
            signals.ignore_all()
            raise SystemExit(_INTERRUPTED_EXIT_CODE if by_keyboard else PREEMPTED_EXIT_CODE)
        if by_keyboard:
            raise KeyboardInterrupt from None
        return stopped

    def _announce(self, stopped: Stopped) -> None:
        assert self.fit is not None
        saved = "The last save failed" if stopped.step is None else f"Saved step {stopped.step}"
        cause = "Interrupted" if stopped.number == signal.SIGINT else "Preempted"
        if self.fit.opened.is_scheduled:
            logger.warning("%s. %s.", cause, saved)
        elif cause == "Preempted" and self._callback.options.requeue and requeue_slurm_job():
            logger.warning("%s. %s, and requeued the Slurm job.", cause, saved)
        else:
            logger.warning("%s. %s. Run the same command again to resume.", cause, saved)

    def _take_over(self) -> None:
        internals, trainer = self._internals, self._internals.trainer
        if not _callbacks(trainer) and hasattr(trainer.strategy, "default_callback"):
            internals.add_callback(trainer.strategy.default_callback())
        if not (callbacks := _callbacks(trainer)):
            return
        if len(callbacks) > 1:
            raise CumulusError("The trainer has more than one CumulusCallback. Give all options to a single one.")
        self._callback = callbacks[0]
        self._callback.is_supervised = True
        self._stack.callback(vars(self._callback).update, fit=None, is_supervised=False)
        if internals.is_trial():
            return
        check_version(internals.lightning().__version__)
        check_strategy(internals)
        requeue_signal = getattr(getattr(trainer.strategy, "cluster_environment", None), "requeue_signal", None)
        self._flag = signals.StopFlag({*signals.STOP_SIGNALS, *filter(None, [requeue_signal])})
        if not self._flag.install():
            logger.warning("`fit` is not on the main thread, so it saves periodically but not on a signal.")
        self._stack.callback(self._flag.uninstall)
        signals.let_through()
        internals.disable_signal_handling()
        internals.once_ranks_have_met(self._open)

    def _open(self) -> None:
        *_, ckpt_path, weights_only = self._arguments
        self.fit = self._callback.fit = Fit(
            self._internals,
            self._callback.options,
            self._flag,
            self._script,
            ckpt_path=ckpt_path or self._internals.given_ckpt_path(),
            weights_only=weights_only,
        )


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
            _exit_preempted()


def _join(original: Callable[[], bool]) -> bool:
    try:
        return original()
    except ProcessExitedException as error:
        if error.exit_code == PREEMPTED_EXIT_CODE:
            raise Stopped(signal.SIGTERM, None) from None
        if error.exit_code == _INTERRUPTED_EXIT_CODE:
            raise KeyboardInterrupt from None
        raise


def _exit_preempted() -> NoReturn:
    atexit.register(signals.ignore_all)
    raise SystemExit(PREEMPTED_EXIT_CODE) from None
