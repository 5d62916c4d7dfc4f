"""The device on which each layer attends. With a `device_map`, that need not be where its weights are kept."""

from collections.abc import Iterator
from typing import Any

import torch

from kvcache.errors import UnsupportedError


def find(model: Any, modules: list[Any]) -> torch.device | list[torch.device]:
    """The device of these attention modules, or one for each if they differ."""
    running = dict(_execution_devices(model, None))
    for name, module in model.named_modules():
        if module in running and running[module].type == "meta":
            raise UnsupportedError(
                f"The weights of {name} are not loaded, or are offloaded with no device to run on. "
                "Load the model with from_pretrained, and a device_map if it is to be offloaded."
            )
    found = []
    for module in modules:
        device, *others = {running[part] for part in module.modules() if part in running}
        if others:
            raise UnsupportedError(
                f"The attention of layer {module.layer_idx} is spread over several devices "
                f"({', '.join(sorted(map(str, [device, *others])))}). Give each layer one device in the device_map."
            )
        found.append(device)
    return found if len(set(found)) > 1 else found[0]


def _execution_devices(module: Any, brought_to: Any) -> Iterator[tuple[Any, torch.device]]:
    """For each module with weights. `brought_to` is where a hook further out will bring those that are offloaded."""
    hook = getattr(module, "_hf_hook", None)  # accelerate's
    offloading = [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
    own = next((each.execution_device for each in offloading), brought_to)
    if (weight := next(module.parameters(recurse=False), None)) is not None:
        yield module, torch.empty(0, device=own).device if weight.is_meta and own is not None else weight.device
    for child in module.children():
        yield from _execution_devices(child, own if any(each.place_submodules for each in offloading) else brought_to)
