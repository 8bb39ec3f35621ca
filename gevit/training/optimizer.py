"""The optimiser. Its learning rate is a tensor, so a CUDA graph can hold its step."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from gevit.layers.positions import PositionNetwork
from gevit.models import Classifier
from gevit.training.recipe import Recipe

FRESH_RATE = 3e-3  # the least peak rate of a model's `fresh_parameters`
MUON_RATE = 3.0  # as a multiple of AdamW's
MUON_MOMENTUM = 0.9
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Jordan et al., 2024


class Optimizer:
    """Adam, AdamW, or Muon for the hidden matrices with AdamW for the rest.

    Attention averages its inputs, which leaves the channels strongly correlated. Muon's orthogonal
    updates are not slowed by that, and AdamW's are. Torch's own Muon cannot be captured in a graph,
    and works in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, model: Classifier, recipe: Recipe) -> None:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.param_groups = [{"params": parameters}]  # what a gradient scaler reads
        self.rate = torch.tensor(recipe.learning_rate, device=parameters[0].device)
        self.weight_decay = recipe.weight_decay

        fresh = set(model.fresh_parameters)
        hidden = _hidden_matrices(model) - fresh if recipe.optimizer == "muon" else set()
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)  # one batch of products each
        for parameter in parameters:
            if parameter in hidden:
                by_shape[parameter.shape].append(parameter)
        self.matrices = list(by_shape.values())
        self.momenta = [torch.stack(group).detach().flatten(2).zero_() for group in self.matrices]
        plain = [parameter for parameter in parameters if parameter not in hidden]
        groups = [p for p in plain if p not in fresh], [p for p in plain if p in fresh]
        self.fresh_factor = max(FRESH_RATE / recipe.learning_rate, 1)
        self.adam = (torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW)(
            [{"params": group} for group in groups],
            self.rate,
            weight_decay=recipe.weight_decay,
            fused=True,
            capturable=self.rate.is_cuda,
        )

    @torch.no_grad()
    def step(self) -> None:
        for settings, factor in zip(self.adam.param_groups, (1, self.fresh_factor), strict=True):
            settings["lr"] = factor * self.rate
        self.adam.step()
        rate = MUON_RATE * self.rate
        for group, momentum in zip(self.matrices, self.momenta, strict=True):
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in group]
            grad = torch.stack(grads).flatten(2)
            momentum.lerp_(grad, 1 - MUON_MOMENTUM)
            update = _orthogonalise(grad.lerp_(momentum, MUON_MOMENTUM))  # Nesterov's
            update *= rate * max(grad.shape[1] / grad.shape[2], 1) ** 0.5
            torch._foreach_mul_(group, 1 - rate * self.weight_decay)
            torch._foreach_sub_(group, update.reshape(-1, *group[0].shape).unbind())

    def tensors(self) -> dict[str, Tensor]:
        adam = self.adam.state_dict()["state"]
        return {f"muon.{i}": momentum for i, momentum in enumerate(self.momenta)} | {
            f"adam.{i}.{name}": tensor
            for i, state in adam.items()
            for name, tensor in state.items()
        }

    def load(self, tensors: dict[str, Tensor]) -> None:
        adam: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            kind, index, *name = key.split(".")
            if kind == "muon":
                self.momenta[int(index)].copy_(tensor)
            else:
                adam[int(index)][name[0]] = tensor.clone()
        self.adam.load_state_dict(self.adam.state_dict() | {"state": adam})


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that mix channels, except the head's."""
    head = getattr(model, "head", None)
    others = {
        parameter
        for module in model.modules()
        if module is head or isinstance(module, PositionNetwork | nn.Embedding)
        for parameter in module.parameters()
    }
    return {
        p
        for name, p in model.named_parameters()
        if name.endswith("weight") and p.dim() > 1 and p[0].numel() > 1 and p not in others
    }


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of [N, rows, columns] near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)
    return matrices
