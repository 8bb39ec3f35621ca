"""Models that turn images, and perhaps text, into embeddings."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gevit.data.decoding import read_image
from gevit.data.transforms import as_floats, to_shape
from gevit.extras import require
from gevit.groups import Group
from gevit.layers.basic import Standardise
from gevit.models.factory import MODEL_FILE
from gevit.training.step import uses_cpu
from posthoc import Invariant
from posthoc.pretrained import is_pretrained_name, processor_settings
from posthoc.runs import open_wrapped
from sae.encoder_spec import READ_TEXT, EncoderSpec

SHORT_NAMES = {
    "clip": "openai/clip-vit-base-patch16",
    "siglip": "google/siglip-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
}
IMAGES_ONLY = "dinov2", "dinov2_with_registers"


class Encoder:
    """CLIP, SigLIP or DINOv2 from the hub or a folder, or any model that `posthoc` opens."""

    def __init__(
        self, name: str = "clip", invariant: str | None = None, image_size: int | None = None
    ) -> None:
        path, is_plain = Path(name), str(invariant).lower() == "none"
        group = None if is_plain else str(Group(str(invariant)))
        if path.is_absolute() and not path.exists():
            raise FileNotFoundError(
                f"there is no encoder at {path}; `sae index --encoder` takes its new place"
            )
        source = SHORT_NAMES.get(name.lower()) or (str(path.resolve()) if path.exists() else name)
        is_run = (path / MODEL_FILE).is_file() and not (path / "config.json").exists()
        is_classifier = is_run or path.is_file() or is_pretrained_name(source)
        kind = _Classifier if is_classifier else _Transformer
        self.network: Any = kind(source, image_size).eval()
        self.spec = EncoderSpec(
            source, self.network.kind, self.network.side, group, _digest(self.network)
        )
        self.device = torch.device("cpu" if uses_cpu("auto") else "cuda")
        self.network.to(self.device)
        self.batch_size = 8 if self.device.type == "cpu" else 128  # a CPU gains from its cache
        self._features = (
            Invariant(self.network, group, head=False, chunk_size=self.batch_size)
            if group
            else self.network
        )

    @classmethod
    def reopen(cls, spec: EncoderSpec) -> "Encoder":
        encoder = cls(spec.name, spec.invariant, spec.image_size)
        if encoder.spec != spec:
            raise ValueError(
                f"the weights of {spec.name} have changed since the images were embedded; "
                "index them into a new folder"
            )
        return encoder

    def prepare(self, image: Tensor | Path) -> Tensor:
        """Stretched and never cropped, so that a turned or mirrored photo gives turned pixels."""
        pixels = read_image(image) if isinstance(image, Path) else image
        return to_shape(as_floats(pixels)[None], self.network.channels, self.spec.image_size)[0]

    @torch.no_grad()
    def embed_images(self, prepared: Sequence[Tensor]) -> Tensor:
        batches = torch.stack(list(prepared)).split(self.batch_size)
        return torch.cat([self._features(b.to(self.device)).float().cpu() for b in batches])

    @torch.no_grad()
    def embed_text(self, texts: Sequence[str]) -> Tensor:
        """Vectors of unit length."""
        return F.normalize(self._reader().read(texts, self.device).float().cpu())

    def whole_words(self) -> list[str]:
        """Those that the tokenizer does not split."""
        tokens = self._reader().tokenizer.get_vocab()
        matches = (re.fullmatch("▁([a-z]{3,})|([a-z]{3,})</w>", token) for token in tokens)
        return [match[1] or match[2] for match in matches if match]

    def _reader(self) -> Any:
        if not self.spec.reads_text:
            raise ValueError(f"the encoder {self.spec.name} reads no text; CLIP and SigLIP do")
        return self.network


class _Transformer(nn.Module):
    channels = 3

    def __init__(self, source: str, side: int | None) -> None:
        super().__init__()
        self.library = transformers = require("transformers", "search")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(source)
        self.source, self.kind = source, config.model_type
        if self.kind not in READ_TEXT + IMAGES_ONLY:
            raise ValueError(
                f"{source} is a {self.kind} model, not CLIP, SigLIP or DINOv2; "
                f"an image classifier goes by hf:{source}"
            )
        self.model = transformers.AutoModel.from_pretrained(source, dtype="float32")
        self.own_side, mean, std = processor_settings(source)
        self.side, self.standardise = side or self.own_side, Standardise(mean, std, False)
        patch = getattr(config, "vision_config", config).patch_size
        if side and side != self.own_side and side % patch:
            raise ValueError(f"the image size must be a multiple of {source}'s patches, {patch}")

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.standardise(images)
        if self.kind in IMAGES_ONLY:
            return self.model(pixels).pooler_output
        resized = self.side != self.own_side
        return self.model.get_image_features(pixels, interpolate_pos_encoding=resized).pooler_output

    @cached_property
    def tokenizer(self) -> Any:
        return self.library.AutoTokenizer.from_pretrained(self.source)

    def read(self, texts: Sequence[str], device: torch.device) -> Tensor:
        # SigLIP reads its last position, and learned with all of them filled and none masked.
        tokens = self.tokenizer(
            list(texts),
            padding="max_length" if self.kind == "siglip" else "longest",
            max_length=self.model.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )
        return self.model.get_text_features(tokens["input_ids"].to(device)).pooler_output


class _Classifier(nn.Module):
    """What a classifier's head is given, averaged over any group and space axes."""

    kind = "classifier"

    def __init__(self, source: str, side: int | None) -> None:
        super().__init__()
        model: Any = open_wrapped(source, None, None, side).invariant.model
        self.model = model
        self.channels = model.config.in_channels
        self.side = model.config.image_size

    def forward(self, images: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self.model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.model(self.model.inputs(images))
        return seen[-1].reshape(*seen[-1].shape[:2], -1).mean(2)


def _digest(network: nn.Module) -> str:
    """Any training changes the start of some tensor, so the rest need not be read."""
    starts = [parameter.detach().flatten()[:1024].float() for parameter in network.parameters()]
    return hashlib.sha256(torch.cat(starts).numpy().tobytes()).hexdigest()[:12]
