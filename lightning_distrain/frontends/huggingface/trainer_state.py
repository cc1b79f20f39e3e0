"""What a joiner or a recovery checkpoint needs of a Trainer, besides its model, optimizer, scheduler and data."""

from typing import Any

from transformers.trainer_callback import ExportableState

from lightning_distrain.frontends.huggingface.trainer_steps import TrainerSteps

# The other fields follow from the script's arguments, which a resume may change.
_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


def running_totals(trainer: Any) -> dict[str, float]:
    """Return the attributes in which TRL adds up all workers' tokens. Between two logs they are estimates."""
    return {name: float(vars(trainer)[name]) for name in vars(trainer).keys() & {"_total_train_tokens"}}


class TrainerProgress:
    def __init__(self, trainer: Any, steps: TrainerSteps) -> None:
        self._trainer, self._steps = trainer, steps

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": {name: getattr(self._trainer.state, name) for name in _FIELDS},
            "callbacks": {name: each.state()["attributes"] for name, each in self._callbacks().items()},
            "drawn": self._steps.drawn,
            "totals": running_totals(self._trainer),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._trainer.state).update({name: saved["state"][name] for name in _FIELDS})
        for name, callback in self._callbacks().items():
            values = saved["callbacks"].get(name, {})
            vars(callback).update({key: values[key] for key in values.keys() & callback.state()["attributes"].keys()})
        totals = running_totals(self._trainer) | saved.get("totals", {})
        vars(self._trainer).update({name: totals[name] for name in running_totals(self._trainer)})
        self._steps.drawn = saved["drawn"]

    def _callbacks(self) -> dict[str, Any]:
        exportable = (each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState))
        return {f"{index}:{type(each).__name__}": each for index, each in enumerate(exportable)}
