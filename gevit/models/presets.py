"""Named architectures."""

from dataclasses import replace
from typing import Any

from gevit.models.base import ModelConfig
from gevit.models.gcnn import GCNN, GCNNConfig
from gevit.models.gevit import GEViT, GEViTConfig
from gevit.models.hybrid import Hybrid, HybridConfig, PatchGEViT, PatchGEViTConfig
from gevit.models.vit import ViT, ViTConfig

# Model files hold these names.
ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "gevit": (GEViTConfig, GEViT),
    "patch_gevit": (PatchGEViTConfig, PatchGEViT),
    "hybrid": (HybridConfig, Hybrid),
    "gcnn": (GCNNConfig, GCNN),
    "vit": (ViTConfig, ViT),
}


def architecture_of(config: ModelConfig) -> str:
    return next(name for name, (kind, _) in ARCHITECTURES.items() if type(config) is kind)


_DIGITS: dict[str, Any] = {"in_channels": 1, "image_size": 28}
_PCAM: dict[str, Any] = {"in_channels": 3, "image_size": 96, "num_classes": 2}
# What makes a small GE-ViT learn in minutes.
_QUICK: dict[str, Any] = {
    "norm_after_blocks": True,
    "mean_over_space": True,
    "focused_start": True,
    "attention_dropout": 0.0,
    "value_dropout": 0.0,
}
# The study's GE-ViT behind either front end.
_BEHIND: dict[str, Any] = {
    "channels": 20,
    "growth": (1, 1),
    "crops": ((1, 0), (0, 0, 0)),
    "norm_after_blocks": True,
}
_SMALL = GEViTConfig(
    **_DIGITS, **_QUICK, channels=16, growth=(1, 1, 2, 1), crops=((), (), (1,), (0,)), heads=4
)
_LIFTED = HybridConfig(
    **_DIGITS,
    **_QUICK,
    convolutions=((8,), (12,), (24,)),
    lifting_size=7,
    channels=24,
    growth=(1,),
    crops=((0,),),
    heads=3,
)
_ROTMNIST = GEViTConfig(**_DIGITS, channels=20, growth=(1, 1), crops=((2, 0), (2, 1, 1)))

PRESETS: dict[str, ModelConfig] = {
    "hybrid_lifted": _LIFTED,
    "gcnn": GCNNConfig(**_DIGITS, convolutions=((8,), (12,), (24, 16)), lifting_size=7),
    "gevit_small": _SMALL,
    "gevit_global": replace(_SMALL, global_attention=True),
    # The published models.
    "gevit_rotmnist": _ROTMNIST,
    "gsa_rotmnist": replace(_ROTMNIST, encoding="gsa"),
    "gevit_pcam": GEViTConfig(
        **_PCAM,
        channels=12,
        growth=(1, 2, 2, 2),
        crops=((), (0,), (2, 1), (1,)),
        norm_after_blocks=True,
        pool_at_end=True,
    ),
    "gevit_cifar10": GEViTConfig(
        in_channels=3,
        image_size=32,
        channels=96,
        growth=(1, 2, 1),
        crops=((0, 0), (0, 0), (0, 0)),
        group="D1",
        norm_after_blocks=True,
        input_dropout=0.2,
        value_dropout=0.0,
        pool_dropout=0.3,
    ),
    "gevit_patch": PatchGEViTConfig(**_PCAM, **_BEHIND, patch_size=6, window=3),
    "hybrid": HybridConfig(
        **_PCAM,
        **_BEHIND,
        group="D4",
        convolutions=((8,) * 8,),
        padded=False,
        relu=True,
        grid=6,
        pool_at_end=True,
    ),
    "vit_mnist": ViTConfig(**_DIGITS, patch_size=4, width=64, depth=6, heads=4, mlp_width=512),
    "vit_imagenet10": ViTConfig(
        in_channels=3,
        image_size=256,
        patch_size=16,
        width=128,
        depth=6,
        heads=16,
        mlp_width=256,
        stochastic_depth=0.1,
    ),
}
