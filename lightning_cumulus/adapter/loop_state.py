"""What the loops hold and Lightning's checkpoint leaves out, such as the running averages of logged values."""

from dataclasses import fields
from typing import Any

from lightning_cumulus.adapter.internals import Internals

_METRIC_FIELDS = ("has_reset", "_forward_cache", "_update_count", "_computed")
_LOGGER_FIELDS = ("_progress_bar_metrics", "_logged_metrics", "_callback_metrics", "_current_fx", "_first_loop_iter")
_MODEL_CHECKPOINT_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def loop_state(internals: Internals) -> dict[str, Any]:
    fit, connector = internals.trainer.fit_loop, internals.trainer._logger_connector
    return {
        "results": {key: _describe_result(result) for key, result in fit.epoch_loop._results.items()},
        "logger": {name: getattr(connector, name) for name in _LOGGER_FIELDS},
        "model_checkpoints": {
            callback.state_key: {name: getattr(callback, name) for name in _MODEL_CHECKPOINT_FIELDS}
            for callback in internals.model_checkpoints()
        },
        # On the CPU, resetting a pruned weight makes it share its memory with the copy, which then trains along.
        "spent_tickets": [weight.data_ptr() == copy.data_ptr() for weight, copy in internals.lottery_tickets()],
        "restarting": fit._restarting,
        "has_validated": fit.epoch_loop.val_loop._has_run,
    }


def load_loop_state(internals: Internals, state: dict[str, Any]) -> None:
    fit = internals.trainer.fit_loop
    fit.epoch_loop._results.clear()
    for key, result in state["results"].items():
        fit.epoch_loop._results[key] = _rebuild_result(internals, result)
    vars(internals.trainer._logger_connector).update(state["logger"])
    for callback in internals.model_checkpoints():
        vars(callback).update(state["model_checkpoints"].get(callback.state_key, {}))
    for (weight, copy), is_spent in zip(internals.lottery_tickets(), state["spent_tickets"], strict=False):
        if is_spent:
            copy.data = weight.data
    fit._restarting, fit.epoch_loop.val_loop._has_run = state["restarting"], state["has_validated"]


def _rebuild_result(internals: Internals, saved: dict[str, Any]) -> Any:
    module = internals.trainer.lightning_module
    results = internals.lightning("trainer.connectors.logger_connector.result")
    meta = results._Metadata(**saved["meta"])
    meta.sync = results._Sync(fn=internals.trainer.strategy.reduce, **saved["sync"])
    result = results._ResultMetric(meta, saved["is_tensor"]).to(module.device)
    vars(result).update(saved["values"])
    if not saved["is_tensor"]:
        result.value = module.get_submodule(meta.metric_attribute)
    return result


def _describe_result(result: Any) -> dict[str, Any]:
    meta = {item.name: getattr(result.meta, item.name) for item in fields(result.meta) if item.name != "_sync"}
    sync, names = result.meta.sync, (*_METRIC_FIELDS, *result._defaults)
    return {
        "meta": {**meta, "reduce_fx": result.meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "values": {name: getattr(result, name) for name in names},
    }
