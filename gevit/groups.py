"""The rotation groups Cn and the dihedral groups Dn, with tables derived from the group law."""

import math
import re
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn

from gevit_kernels.attention.checks import MAX_GROUP_SIZE

GroupLike: TypeAlias = "Group | str | nn.Module"


@dataclass(frozen=True, init=False, repr=False)
class Group:
    """`Group("C4")` has 4 rotations; `Group("D4")` has those and their 4 mirror images.

    M_i turns by 2πi/n, and M_(n+i) = diag(-1, 1) M_i, on coordinates x (along the width) and
    y (along the height). Element i is h_i = M_i⁻¹, so element 0 is the identity.
    """

    rotations: int
    mirrored: bool

    def __init__(self, group: GroupLike) -> None:
        name = _name_of(group)
        match = re.fullmatch(r"([CD])([1-9][0-9]*)", name.strip().upper())
        if not match:
            raise ValueError(
                f"unknown group {name!r}: write Cn for n rotations, or Dn to add their mirror "
                "images, as in 'C4' or 'D4'"
            )
        object.__setattr__(self, "rotations", int(match[2]))
        object.__setattr__(self, "mirrored", match[1] == "D")
        if self.size > MAX_GROUP_SIZE:
            raise ValueError(
                f"group {self} has {self.size} elements, past the limit of {MAX_GROUP_SIZE}"
            )

    @property
    def size(self) -> int:
        return self.rotations * (2 if self.mirrored else 1)

    def __len__(self) -> int:
        return self.size

    def __str__(self) -> str:
        return f"{'D' if self.mirrored else 'C'}{self.rotations}"

    def __repr__(self) -> str:
        return f"Group('{self}')"

    def _turns_and_signs(self) -> tuple[Tensor, Tensor]:
        elements = torch.arange(self.size, device="cpu")
        return elements % self.rotations, 1 - 2 * (elements // self.rotations)

    def angles_and_signs(self) -> tuple[Tensor, Tensor]:
        """Each M_i's angle in radians, and its determinant: -1 for a mirror image."""
        turns, signs = self._turns_and_signs()
        return turns.double() * (2 * math.pi / self.rotations), signs.double()

    def matrices(self) -> Tensor:
        """[G, 2, 2], float64: the M_i."""
        angles, signs = self.angles_and_signs()
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([signs * cos, -signs * sin, sin, cos], dim=1).view(-1, 2, 2)

    def products(self) -> Tensor:
        """[G, G]: the index of h_a h_b."""
        turns, signs = self._turns_and_signs()
        # h_a h_b = (M_b M_a)⁻¹, and a turn changes its direction as a's mirror passes it.
        turn = (turns[:, None] + signs[:, None] * turns) % self.rotations
        return turn + self.rotations * (signs[:, None] != signs)

    def inverses(self) -> Tensor:
        """[G]: the index of h_a⁻¹."""
        return self.products().argmin(dim=1)

    def left_quotients(self) -> Tensor:
        """[G, G]: the index of h_a⁻¹ h_b."""
        return self.products()[self.inverses()]

    def relative_elements(self) -> Tensor:
        """[G, G, G]: at [v, g, m], the index of h_v⁻¹ h_g h_m⁻¹ h_g."""
        quotients = self.left_quotients()
        return self.products()[quotients[:, :, None], quotients.T]

    def window_coordinates(self, window: int) -> tuple[Tensor, Tensor]:
        """The y and the x of M_v (x, y), each [G, window, window], for offsets scaled to ±1."""
        radius = window // 2
        steps = torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu") / max(
            radius, 1
        )
        offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
        # Rounding makes equal coordinates equal to the last bit, and turns 6e-17 into 0.
        x, y = torch.einsum("vij,jyx->ivyx", self.matrices(), offsets).round(decimals=12) + 0.0
        return y, x

    def grid_elements(self) -> list[int]:
        """The elements that move pixels onto pixels: quarter turns, and their mirror images."""
        return [element for element in range(self.size) if 4 * element % self.rotations == 0]

    def transform(self, images: Tensor, element: int) -> Tensor:
        """Apply one of the `grid_elements` to [..., H, W]."""
        if element not in self.grid_elements():
            raise ValueError(f"element {element} of {self} is not a quarter turn or a mirror")
        mirror, turn = divmod(element, self.rotations)
        return (images.flip(-1) if mirror else images).rot90(4 * turn // self.rotations, (-2, -1))

    def transform_features(self, features: Tensor, element: int) -> Tensor:
        """Apply it to [..., G, H, W], where it also permutes the group axis."""
        sources = self.left_quotients()[element]
        return self.transform(features, element)[..., sources, :, :]


class GroupState(nn.Module):
    """The `group` submodule of the published layers. Nothing reads its buffers; they are here so
    that state dicts load strictly in both directions."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.name, self.num_elements = str(group), group.size
        parameters = 2 if group.mirrored else 1
        elements = torch.stack(group.angles_and_signs()[:parameters], dim=1)
        device = torch.get_default_device()
        self.register_buffer("_identity", torch.arange(parameters, dtype=torch.float32))
        self.register_buffer("_elements", elements.to(device))
        self.register_buffer("_relative_positions", group.relative_elements()[0].clone().to(device))

    def extra_repr(self) -> str:
        return self.name


def _name_of(group: GroupLike) -> str:
    if isinstance(group, str | Group):
        return str(group)
    if isinstance(group, GroupState):
        return group.name
    size, kind = getattr(group, "num_elements", None), type(group).__name__
    if size is not None and kind in ("SE2", "E2"):  # the published classes
        return f"C{size}" if kind == "SE2" else f"D{size // 2}"
    raise TypeError(
        f"group must be a name such as 'C4', a Group, or an SE2 or E2 module, not {kind}"
    )
