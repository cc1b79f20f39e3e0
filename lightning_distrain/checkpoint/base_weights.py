"""Leaves an adapter's base model out of a checkpoint, as peft does. The script loads that model again anyway."""

import sys
from typing import Any

from torch import Tensor, nn

from lightning_distrain.averaging.checksums import checksums
from lightning_distrain.checkpoint.compiled_keys import with_keys_of
from lightning_distrain.errors import CheckpointError


class BaseWeights:
    """The frozen parameters that ``from_pretrained`` has loaded into a module's peft models.

    All others are saved, because they may be random, such as a new head or the embeddings of added tokens.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._at_start = checksums(_pretrained(module))

    def split(self, state: dict[str, Any]) -> dict[str, int]:
        """Remove the unchanged base weights from the module's ``state``, and return their checksums."""
        now = checksums({name: state[name] for name in self._at_start if name in state})
        left_out = {name: each for name, each in now.items() if self._at_start[name] == each}
        for name in left_out:
            del state[name]
        return left_out


def joined(module: nn.Module, state: dict[str, Any], left_out: dict[str, int]) -> dict[str, Any]:
    """Return ``state`` with the module's own base weights. Raise if they are not those that were left out."""
    own, left_out = module.state_dict(), with_keys_of(module, left_out)
    found = checksums({name: own[name] for name in left_out if name in own})
    if differing := [name for name, each in left_out.items() if found.get(name) != each]:
        raise CheckpointError(
            f"The checkpoint is of an adapter for another base model: {differing[0]} differs. Load the same "
            "model as before, in the same dtype.",
            on_all_workers=True,
        )
    state.update({name: own[name] for name in left_out})
    return state


def _pretrained(module: nn.Module) -> dict[str, Tensor]:
    if (peft := sys.modules.get("peft")) is None:
        return {}
    models = [each for each in module.modules() if isinstance(each, peft.PeftModel)]
    # Other ways to start an adapter, such as PiSSA, rewrite the base weights, and not the same way each time.
    starts = (getattr(config, "init_lora_weights", True) for each in models for config in each.peft_config.values())
    if any(each not in (True, False, "gaussian") for each in starts):
        return {}
    adapters = (peft.get_peft_model_state_dict(each, adapter_name=name) for each in models for name in each.peft_config)
    needed = {each.data_ptr() for adapter in adapters for each in adapter.values()}
    frozen = (each for model in models for each in model.parameters() if not each.requires_grad)
    loaded = {
        id(each) for each in frozen if getattr(each, "_is_hf_initialized", False) and each.data_ptr() not in needed
    }
    return {name: each.data for name, each in module.named_parameters(remove_duplicate=False) if id(each) in loaded}
