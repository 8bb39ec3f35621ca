"""Reading a model's output and its head's input, without changing the model."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

OUTPUT_KEYS = "logits", "out", "predicted_depth", "image_embeds", "pooler_output"


def run(
    model: nn.Module, head: str | None, images: Tensor, *arguments: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The model's output, and the head's input if the head made that output from a vector.
    `head` is its dotted name."""
    calls, thread = [], threading.get_ident()

    def record(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if threading.get_ident() == thread:
            calls.append((inputs, output, _stamp(output)))

    if head is None:
        return _main_tensor(model(images, *arguments, **options), images), None
    with model.get_submodule(head).register_forward_hook(record):
        output = _main_tensor(model(images, *arguments, **options), images)
    if calls:
        inputs, result, stamp = calls[-1]
        is_output = (
            isinstance(result, Tensor)
            and result.numel() == output.numel()
            and result.data_ptr() == output.data_ptr()
        )
        if is_output and len(inputs) == 1 and inputs[0].shape[2:].numel() == 1:
            now = _stamp(result)  # a layer that works in place may have followed
            if torch.equal(now, stamp) if isinstance(stamp, Tensor) else now == stamp:
                return output, inputs[0]
    return output, None


def _stamp(output: Any) -> Any:
    """What changes when a tensor is written to. In inference mode, that is only its values."""
    if not isinstance(output, Tensor):
        return None
    return output.nan_to_num() if output.is_inference() else output._version


def _main_tensor(output: Any, images: Tensor) -> Tensor:
    """[B, N], or maps [B, C, H, W] or [B, H, W]."""
    if isinstance(output, Mapping):
        keys = [key for key in OUTPUT_KEYS if output.get(key) is not None]
        if keys:
            output = output[keys[0]]
        elif "last_hidden_state" in output:
            output = output["last_hidden_state"]
            output = output[:, 0] if output.dim() == 3 else output  # the class token
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, Tensor) and output.dim() and output.shape[0] == images.shape[0]:
        if output.shape[2:].numel() == 1 and images.shape[2:].numel() > 1:
            return output.reshape(output.shape[0], output.shape[1:].numel())
        if output.dim() == 4 or output.shape[1:] == images.shape[2:]:
            return output
    found = (
        f"the shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    )
    raise ValueError(
        f"the model must return [batch, values] or maps [batch, channels, height, width], "
        f"not {found}; pass a module that picks or pools such a tensor from it"
    )
