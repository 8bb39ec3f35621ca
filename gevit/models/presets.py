"""Named architectures."""

from gevit.models.gevit import GEViTConfig

PRESETS = {
    # Learns in minutes on two cores.
    "gevit_small": GEViTConfig(
        in_channels=1,
        channels=16,
        growth=(1, 1, 2, 1),
        crops=((), (), (1,), (0,)),
        heads=4,
        norm_after_blocks=True,
        mean_over_space=True,
        focused_start=True,
        attention_dropout=0.0,
        value_dropout=0.0,
    ),
    # The published models.
    "gevit_rotmnist": GEViTConfig(
        in_channels=1, channels=20, growth=(1, 1), crops=((2, 0), (2, 1, 1))
    ),
    "gevit_pcam": GEViTConfig(
        in_channels=3,
        channels=12,
        growth=(1, 2, 2, 2),
        crops=((), (0,), (2, 1), (1,)),
        num_classes=2,
        norm_after_blocks=True,
        pool_at_end=True,
    ),
    "gevit_cifar10": GEViTConfig(
        in_channels=3,
        channels=96,
        growth=(1, 2, 1),
        crops=((0, 0), (0, 0), (0, 0)),
        group="D1",
        norm_after_blocks=True,
        input_dropout=0.2,
        value_dropout=0.0,
        pool_dropout=0.3,
    ),
}
