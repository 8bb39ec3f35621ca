"""The position encoding of the attention layers."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from gevit.groups import Group
from gevit.layers.basic import NORM_EPS, Norm
from gevit_kernels.positions import HIDDEN, Network, embed_coordinates

COORDINATE_NOISE = 1e-6  # published tables hold values such as 6e-17 for 0
COORDINATE_ROUNDING = 0.01  # tables saved in bfloat16 are this far off, and still equivariant


class NotEquivariantWarning(UserWarning):
    """Loaded position tables make a layer only roughly equivariant."""


class PositionNetwork(nn.Sequential):
    """Embeds coordinates: [N] -> [N, width].

    The first bias must not start at 0: the norm would then pass on a coordinate's sign alone.
    """

    def __init__(self, width: int) -> None:
        with warnings.catch_warnings():  # a head narrower than 3 leaves no width here
            warnings.filterwarnings("ignore", "Initializing zero-element tensors")
            layers = nn.Conv2d(1, HIDDEN, 1), Norm(HIDDEN), nn.SiLU(), nn.Conv2d(HIDDEN, width, 1)
        super().__init__(*layers)

    def weights(self) -> Network:
        layers: list[Any] = list(self)
        first, norm, last = layers[0], layers[1].layer_norm, layers[3]
        return Network(first.weight, first.bias, norm.weight, norm.bias, last.weight, last.bias)

    def forward(self, coordinates: Tensor) -> Tensor:
        return embed_coordinates(coordinates, self.weights(), NORM_EPS)


def position_tables(group: Group, window: int, encoding: str) -> tuple[Tensor, Tensor, Tensor]:
    """The published `row_indices` and `col_indices` [V, K, K], and `g_indices` [V, G, G]."""
    rows, columns = group.window_coordinates(window)
    if encoding == "gevit":
        return rows, columns, group.relative_elements()
    if encoding != "gsa":
        raise ValueError(f"unknown encoding {encoding!r}; choose 'gevit' or 'gsa'")
    if group.mirrored:
        raise ValueError(f"the encoding 'gsa' is defined for the groups Cn, not for {group}")
    m, backwards = torch.arange(group.size, device="cpu"), group.inverses()
    return rows[backwards], columns[backwards], (m + m[:, None, None] - m[:, None]) % group.size


def distinct_coordinates(table: Tensor) -> tuple[Tensor, Tensor]:
    """A table's distinct values, and each entry's index among them."""
    return table.masked_fill(table.abs() < COORDINATE_NOISE, 0).unique(return_inverse=True)


def tables_are_equivariant(
    group: Group, rows: Tensor, columns: Tensor, elements: Tensor | None
) -> bool:
    """Whether the coordinates turn with the group, and `elements[v, g, m]` stays the same when one
    element multiplies all three."""
    for table, expected in zip(
        (rows, columns), group.window_coordinates(rows.shape[-1]), strict=True
    ):
        if not torch.allclose(table.cpu().double(), expected, rtol=0, atol=COORDINATE_ROUNDING):
            return False
    if elements is None:
        return True
    elements = elements.cpu()
    generators = group.products()[[1 % group.size, group.size - 1]]
    return all(torch.equal(elements[h][:, h][:, :, h], elements) for h in generators)


def warn_not_equivariant(group: Group) -> None:
    warnings.warn(
        f"the loaded position tables are not equivariant under {group}, as the published D4 and D8 "
        "tables are not. They are used as they are, so outputs match the original model's and "
        "change a little when the input turns. A new model has equivariant tables.",
        NotEquivariantWarning,
        stacklevel=2,
    )
