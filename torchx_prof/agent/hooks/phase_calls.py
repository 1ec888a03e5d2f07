"""The calls in which programs load data and save checkpoints. Windows mark them, and the log times them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchx_prof.agent.hooks.patches import Patches

# Inner functions where there are some: the program may have imported the public one under any name.
_CALLS = {
    "data": (
        "torch.utils.data.dataloader:DataLoader.__iter__",
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
        "torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.__iter__",
        "torchdata.nodes.loader:Loader.__iter__",
        "torchdata.nodes.loader:LoaderIterator.next",
    ),
    "checkpoint": (
        "torch.serialization:_save",
        "torch.serialization:_legacy_save",
        "torch.distributed.checkpoint.state_dict_saver:_stateful_to_state_dict",
        "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
        "safetensors.torch:_flatten",
        "safetensors.torch:_flatten_as_ptr",
        "safetensors.torch:serialize",
        "safetensors.torch:serialize_file",
        "accelerate.accelerator:Accelerator.save_state",
        "transformers.modeling_utils:PreTrainedModel.save_pretrained",
        "transformers.trainer:Trainer._save_checkpoint",
        "lightning.pytorch.trainer.trainer:Trainer.save_checkpoint",
        "pytorch_lightning.trainer.trainer:Trainer.save_checkpoint",
        "lightning.fabric.fabric:Fabric.save",
        "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",
    ),
}
_CHECKPOINT_FUNCTIONS = (
    "torch.distributed.checkpoint.state_dict_saver:async_save",
    "megatron.training.checkpointing:save_checkpoint",
)


def wrap_all(patches: Patches, wrap: Callable[[str, Any], Any]) -> None:
    """Replace each with `wrap(phase, function)`."""
    for phase, targets in _CALLS.items():
        for target in targets:
            patches.add(target, functools.partial(wrap, phase))
    for target in _CHECKPOINT_FUNCTIONS:
        patches.add(target, functools.partial(wrap, "checkpoint"), aliases=True)
