"""One training step, on whatever devices there are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from torch import Tensor

from gevit.models import Classifier
from gevit.training.optimizer import Optimizer
from gevit.training.recipe import Recipe

MAX_GRADIENT_NORM = 1.0
EAGER_CALLS = 3  # before a capture: they compile the kernels and make the optimiser's state


def uses_cpu(backend: str) -> bool:
    return backend == "numba" or not torch.cuda.is_available()


def make_accelerator(backend: str = "auto", precision: str = "fp32") -> Accelerator:
    """On a GPU if there is one that `backend` can use, and as one of the processes of torchrun."""
    on_cpu = uses_cpu(backend)
    if on_cpu and precision == "fp16":
        raise ValueError("the precision fp16 needs a GPU; on a CPU, use bf16")
    if not torch.distributed.is_initialized():
        AcceleratorState._reset_state(True)  # it would keep the first settings of the process
    return Accelerator(
        cpu=on_cpu,
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )


@contextmanager
def repeatable(strict: bool) -> Iterator[None]:
    """cuDNN's and SDPA's gradients would otherwise vary from run to run. Unless `strict`, a layer
    that has no repeatable gradient gives a warning and not an error."""
    settings: Any = torch.utils.deterministic
    filled = settings.fill_uninitialized_memory
    was_on = torch.are_deterministic_algorithms_enabled()
    was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=not strict)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_lenient)
        settings.fill_uninitialized_memory = filled


class Graphed:
    """Calls `function` as usual a few times, and from then on replays it as a CUDA graph. Its
    arguments must keep their shapes, and each call overwrites the last one's result."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.calls = function, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, *tensors: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= EAGER_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                result = self.function(*tensors)
            torch.cuda.synchronize()
            return result
        if self.calls == EAGER_CALLS + 1:
            self.inputs = [tensor.clone() for tensor in tensors]
            # The loader's thread pins memory meanwhile, which a global capture would forbid.
            with torch.cuda.graph(
                self.graph, stream=self.stream, capture_error_mode="thread_local"
            ):
                self.result = self.function(*self.inputs)
        for kept, tensor in zip(self.inputs, tensors, strict=True):
            kept.copy_(tensor)
        self.graph.replay()
        return self.result


class Step:
    """Forward, backward and update, for this process's share of a batch of `batch_size`."""

    def __init__(
        self, model: Classifier, recipe: Recipe, batch_size: int, accelerator: Accelerator
    ) -> None:
        self.model, self.accelerator = model.to(accelerator.device), accelerator
        self.optimizer, self.smoothing = Optimizer(model, recipe), recipe.label_smoothing
        self.prepared = accelerator.prepare(model)
        # Processes average their gradients, and their shares may differ in size.
        self.weight = accelerator.num_processes / batch_size
        # A scaler waits for the GPU in each step, and so cannot be captured.
        can_capture = accelerator.num_processes == 1 and accelerator.scaler is None
        self.is_graphed = recipe.cuda_graph and accelerator.device.type == "cuda" and can_capture
        self.run = Graphed(self.eagerly) if self.is_graphed else self.eagerly

    def __call__(self, images: Tensor, targets: Tensor, rate: float) -> Tensor:
        self.optimizer.rate.fill_(rate)
        return self.run(
            *(t.to(self.accelerator.device, non_blocking=True) for t in (images, targets))
        )

    def eagerly(self, images: Tensor, targets: Tensor) -> Tensor:
        parameters, scaler = self.optimizer.param_groups[0]["params"], self.accelerator.scaler
        for parameter in parameters:
            parameter.grad = None
        logits = self.prepared(self.model.inputs(images))
        loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing)
        loss = loss * self.weight
        self.accelerator.backward(loss)
        if scaler is not None:
            scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        if scaler is None:
            self.optimizer.step()
        else:
            scaler.step(self.optimizer)
            scaler.update()
        return loss.detach()

    def release(self) -> None:
        """Take Accelerate's autocast off the model again."""
        self.accelerator.unwrap_model(self.prepared, keep_fp32_wrapper=False)
