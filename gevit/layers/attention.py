"""Lifting and group attention, with the published layers' arguments and state dicts."""

from contextlib import nullcontext
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gevit.groups import Group, GroupLike, GroupState
from gevit.layers.basic import NORM_EPS, Pointwise
from gevit.layers.positions import (
    PositionNetwork,
    distinct_coordinates,
    position_tables,
    tables_are_equivariant,
    warn_not_equivariant,
)
from gevit_kernels import choose_backend, local_attention, mix_channels, position_table
from gevit_kernels.attention.checks import check_dropout, check_window
from gevit_kernels.backends import FUSED_DTYPES, autocast_device, check_backend

# On a GPU, folding the matrices takes some thirty launches, which only this many queries repay.
LOW_RANK_QUERIES = 400_000
_AS_IS = nullcontext()


class LocalAttention(nn.Module):
    """What the two layers share.

    Args:
        group: "C4", "D4", a `Group`, or the published `SE2` or `E2` module.
        in_channels: channels of the input.
        mid_channels: channels of each head.
        out_channels: channels of the output.
        num_heads: attention heads.
        patch_size: the side of the attention window; odd.
        attention_dropout_rate: the chance that an attention weight is dropped in training.
        backend: "auto", "numba", "triton" or "reference".
        encoding: "gevit", or "gsa" for that of GSA-Nets, the baseline that GE-ViT corrects.
    """

    lifts: ClassVar[bool]
    dropout_name: ClassVar[str]  # the published layers differ in it
    _last_warned_load: ClassVar[object] = None

    row_indices: Tensor
    col_indices: Tensor
    g_indices: Tensor
    row_coordinates: Tensor
    col_coordinates: Tensor
    window_slots: Tensor
    group_slots: Tensor

    def __init__(
        self,
        group: GroupLike,
        in_channels: int,
        mid_channels: int,
        out_channels: int,
        num_heads: int,
        patch_size: int,
        attention_dropout_rate: float = 0.0,
        *,
        backend: str = "auto",
        encoding: str = "gevit",
    ) -> None:
        super().__init__()
        sizes = {
            "in_channels": in_channels,
            "mid_channels": mid_channels,
            "out_channels": out_channels,
            "num_heads": num_heads,
        }
        for name, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}")
        check_window(patch_size)
        check_dropout(attention_dropout_rate)
        check_backend(backend)
        self.in_channels, self.mid_channels = int(in_channels), int(mid_channels)
        self.out_channels, self.num_heads = int(out_channels), int(num_heads)
        self.patch_size, self.backend, self.encoding = int(patch_size), backend, encoding

        group = Group(group)
        self.group = GroupState(group)
        position_width = mid_channels // (2 if self.lifts else 3)
        self.row_embedding = PositionNetwork(position_width)
        self.col_embedding = PositionNetwork(position_width)
        if not self.lifts:
            self.group_embedding = nn.Embedding(group.size, mid_channels - 2 * position_width)
        # The heads' channel is d * num_heads + head.
        convolution = nn.Conv2d if self.lifts else nn.Conv3d
        self.query = convolution(in_channels, mid_channels * num_heads, 1)
        self.key = convolution(in_channels, mid_channels * num_heads, 1)
        self.value = convolution(in_channels, mid_channels * num_heads, 1)
        self.wout = Pointwise(mid_channels * num_heads, out_channels)
        self.add_module(self.dropout_name, nn.Dropout(attention_dropout_rate))

        rows, columns, elements = position_tables(group, patch_size, encoding)
        self.register_buffer("row_indices", rows.to(self.query.weight.dtype))
        self.register_buffer("col_indices", columns.to(self.query.weight.dtype))
        if not self.lifts:
            self.register_buffer("g_indices", elements)
        self.index_tables()
        self.to(self.query.weight.device)

    @torch.no_grad()
    def focus_on_positions(self) -> None:
        """Change a new layer so that each head starts on its own part of the window, like a
        convolution's filter. Otherwise all heads start as one blur, and learn slowly."""
        for network in self.row_embedding, self.col_embedding:
            network.get_parameter("3.weight").mul_(6)
        self.get_parameter("query.bias").normal_(std=max(self.in_channels**0.5 / 2, 1))
        self.get_parameter("value.bias").zero_()
        self.get_parameter("wout.bias").zero_()

    @torch.inference_mode(False)  # training may follow a load in inference mode
    def index_tables(self) -> None:
        """Turn the published tables into the operator's: distinct coordinates, and their slots."""
        rows, row_slots = distinct_coordinates(self.row_indices)
        columns, column_slots = distinct_coordinates(self.col_indices)
        if self.lifts:
            group_slots = row_slots.new_zeros(self.group.num_elements, 1, 1)
        elif 0 <= self.g_indices.min() <= self.g_indices.max() < self.group.num_elements:
            group_slots = self.g_indices + (len(rows) + len(columns))
        else:
            raise ValueError(f"g_indices points outside the group {self.group.name}")
        derived = {
            "row_coordinates": rows,
            "col_coordinates": columns,
            "window_slots": torch.stack([row_slots, column_slots + len(rows)]).contiguous(),
            "group_slots": group_slots.contiguous(),
        }
        for name, table in derived.items():
            old = getattr(self, name, None)
            if old is not None and _layout(old) == _layout(table) and not old.is_inference():
                old.copy_(table)  # a captured CUDA graph holds its address
            else:
                self.register_buffer(name, table, persistent=False)

    def has_equivariant_tables(self) -> bool:
        elements = None if self.lifts else self.g_indices
        return tables_are_equivariant(
            Group(self.group), self.row_indices, self.col_indices, elements
        )

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self.row_indices.is_meta:
            return
        self.index_tables()
        # All modules of one `load_state_dict` get the same list of errors, so it names the load.
        load = arguments[-1]
        is_news = not load and load is not self._last_warned_load and self.encoding == "gevit"
        if is_news and not self.has_equivariant_tables():
            LocalAttention._last_warned_load = load
            warn_not_equivariant(Group(self.group))

    def forward(self, x: Tensor) -> Tensor:
        qkv, embeddings, readout = self.operands(x)
        dropout = getattr(self, self.dropout_name)
        heads = local_attention(
            qkv,
            embeddings,
            self.window_slots,
            self.group_slots,
            scale=self.in_channels**-0.5,
            dropout=dropout.p if dropout.training else 0.0,
            backend=self.backend,
        )
        return mix_channels(readout, heads.flatten(1, 2), self.wout.bias, self.backend)

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The operator's qkv and embeddings, and the matrix that reads its heads out."""
        self._check_input(x)
        weight, bias, embeddings, readout = self._matrices(x)
        qkv = mix_channels(weight, x, bias, self.backend)
        heads = 3, embeddings.shape[2], self.num_heads, *[1] * self.lifts
        return qkv.view(x.shape[0], *heads, *x.shape[2:]), embeddings, readout

    def _matrices(self, x: Tensor) -> tuple[Tensor, ...]:
        layers: list[Any] = [self.query, self.key, self.value]
        for layer in (*layers, self.wout):
            if not isinstance(layer, nn.Conv2d | nn.Conv3d) or "weight" in layer.__dict__:
                raise TypeError(
                    f"{type(self).__name__} reads its projections' weights without calling them, "
                    "so it would bypass a wrapper or a weight hook; use torch.nn.utils.parametrize"
                )
        # These are small and shape every score, so they keep their precision.
        device = autocast_device(x)
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else _AS_IS:
            weight = torch.cat([layer.weight for layer in layers])
            bias = torch.cat([layer.bias for layer in layers])
            embeddings = position_table(
                self.row_coordinates,
                self.row_embedding.weights(),
                self.col_coordinates,
                self.col_embedding.weights(),
                bias.new_empty(0, self.mid_channels % 2)
                if self.lifts
                else self.group_embedding.weight,
                self.num_heads,
                NORM_EPS,
                self.backend,
            )
            matrices = weight, bias, embeddings, self.wout.weight
            return _in_input_space(*matrices) if self._gains_from_low_rank(x) else matrices

    def _gains_from_low_rank(self, x: Tensor) -> bool:
        return (
            self.in_channels + 1 < self.mid_channels
            and choose_backend(self.backend, x.device, x.dtype) != "reference"
            and (x.is_cpu or x.numel() // self.in_channels * self.num_heads > LOW_RANK_QUERIES)
        )

    def _check_input(self, x: Tensor) -> None:
        name, weight = type(self).__name__, self.query.weight
        axes = (self.in_channels,) if self.lifts else (self.in_channels, self.group.num_elements)
        if x.shape[1:-2] != axes or 0 in x.shape[-2:]:
            group = "" if self.lifts else f"{axes[-1]} elements of group {self.group.name}, "
            raise ValueError(
                f"{name} expects the shape [batch, {axes[0]} channels, {group}height, width], "
                f"got {list(x.shape)}"
            )
        if x.device != weight.device:
            raise ValueError(f"{name} is on device {weight.device}, but its input is on {x.device}")
        autocasts = torch.is_autocast_enabled(autocast_device(x)) and x.dtype in FUSED_DTYPES
        if x.dtype != weight.dtype and not autocasts:
            raise TypeError(f"{name} has the dtype {weight.dtype}, but its input is {x.dtype}")

    def extra_repr(self) -> str:
        return f"patch_size={self.patch_size}, heads={self.num_heads}, backend={self.backend!r}"


class FusedLiftingAttention(LocalAttention):
    """[B, C, H, W] -> [B, C', G, H, W], in place of the published `LiftLocalSelfAttention`."""

    lifts = True
    dropout_name = "dropout_attention"


class FusedGroupAttention(LocalAttention):
    """[B, C, G, H, W] -> [B, C', G, H, W], in place of the published `GroupLocalSelfAttention`."""

    lifts = False
    dropout_name = "attention_dropout"


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _in_input_space(
    weight: Tensor, bias: Tensor, embeddings: Tensor, readout: Tensor
) -> tuple[Tensor, ...]:
    """The same layer with heads of C + 1 channels in place of D, for images of few channels.

    With x the pixel and its 1, (Wq x) · (Wk x' + e) = x · (Wqᵀ Wk x' + Wqᵀ e). So x itself can be
    the query. It can be the value too, with Wv moved into the readout.
    """
    heads, _, channels = embeddings.shape
    projection = torch.cat([weight.flatten(1), bias[:, None]], dim=1)
    query, key, value = projection.view(3, channels, heads, -1)
    keys = torch.einsum("dhi,dhj->ihj", query, key)
    identity = torch.eye(len(keys), dtype=keys.dtype, device=keys.device)[:, None].expand_as(keys)
    projection = torch.stack([identity, keys, identity]).flatten(0, 2)
    return (
        projection[:, :-1],
        projection[:, -1],
        torch.bmm(embeddings, query.transpose(0, 1)),
        torch.einsum("odh,dhi->oih", readout.reshape(-1, channels, heads), value).flatten(1),
    )
