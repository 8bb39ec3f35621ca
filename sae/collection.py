"""A folder that `sae index` made, and searches in it that give their reasons."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from gevit_kernels import SparseRows
from gevit_kernels.l1_search import check_metric
from sae.autoencoder import SparseAutoencoder
from sae.codes import with_unit_sums
from sae.concepts import read_names
from sae.embeddings import Embeddings, read_embeddings
from sae.index import Index
from sae.layout import EMBEDDINGS_FILE, INDEX_FILE, autoencoder_file, names_file

if TYPE_CHECKING:
    from sae.encoders import Encoder

TEXT_EXAMPLES = 5


def index_of(embeddings: Embeddings, autoencoder: SparseAutoencoder) -> Index:
    index = Index.from_embeddings(embeddings, autoencoder, embeddings.labels, normalise=True)
    index.note = f"{embeddings.edition} {index.origin.autoencoder}"
    return index


@dataclass(frozen=True)
class Concept:
    """A latent's strength in the query and in a hit, and its part of their L1 distance."""

    latent: int
    name: str
    query: float
    hit: float
    part: float


@dataclass(frozen=True)
class Hit:
    """The parts of `shared` and `apart` add up to `l1`. Both lists start with their strongest."""

    name: str
    l1: float
    cosine: float
    shared: list[Concept]
    apart: list[Concept]


class Collection:
    def __init__(self, folder: str | Path = "sae-index") -> None:
        self.folder = Path(folder)
        if not (self.folder / INDEX_FILE).exists():
            raise FileNotFoundError(f"there is no index in {folder}; `sae index PHOTOS` makes one")
        self.index = Index.load(self.folder / INDEX_FILE)
        fingerprint = self.index.origin.autoencoder
        self.autoencoder = SparseAutoencoder.load(autoencoder_file(self.folder, fingerprint))
        self.embeddings = read_embeddings(self.folder / EMBEDDINGS_FILE)
        if not self.index.note.startswith(self.embeddings.edition):  # `sae index` was cut short
            self.index = index_of(self.embeddings, self.autoencoder)
        self.names, self.names_file = self.embeddings.labels, names_file(self.folder, fingerprint)

    @cached_property
    def encoder(self) -> "Encoder":
        from sae.encoders import Encoder

        if self.embeddings.encoder is None:
            raise ValueError(
                f"the encoder of {self.folder} is not known, so it takes only queries that are in "
                "it; name the encoder with `sae index EMBEDDINGS --encoder`"
            )
        return Encoder.reopen(self.embeddings.encoder)

    @property
    def reads_text(self) -> bool:
        return bool(self.embeddings.encoder and self.embeddings.encoder.reads_text)

    @cached_property
    def concept_names(self) -> dict[int, str]:
        return read_names(self.names_file, self.index.width) if self.names_file.exists() else {}

    @cached_property
    def cosine_index(self) -> Index:
        return Index.from_codes(self.embeddings[:], "cosine", self.names)

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def index_for(self, metric: str) -> Index:
        check_metric(metric)
        return self.index if metric == "l1" else self.cosine_index

    def path_of(self, name: str) -> Path:
        return (self.embeddings.folder or Path()) / name

    def concept_name(self, latent: int) -> str:
        return self.concept_names.get(latent, f"#{latent}")

    def embedding_of(self, name: str) -> Tensor:
        """[width], of an image in the collection."""
        if name not in self:
            raise ValueError(f"there is no file {name}, and no image of that name in {self.folder}")
        return self.embeddings[self._rows[name] : self._rows[name] + 1][0]

    def embed_image(self, image: str | Path | Tensor) -> Tensor:
        """A file, or pixels [1 or 3, H, W] from 0 to 1 or of uint8."""
        source = image if isinstance(image, Tensor) else Path(image)
        return self.encoder.embed_images([self.encoder.prepare(source)])[0]

    @torch.no_grad()
    def code_of(self, embedding: Tensor) -> Tensor:
        """[latents], adding up to 1 as the index's rows do."""
        return with_unit_sums(self.autoencoder.encode_rows(embedding)).to_dense()[0]

    def search(
        self, embedding: Tensor, k: int = 10, metric: str = "l1", farthest: bool = False
    ) -> list[Hit]:
        """By the L1 distance of the codes, or the cosine of the embeddings."""
        with torch.no_grad():
            query = self.autoencoder.encode_rows(embedding) if metric == "l1" else embedding
        _, names = self.index_for(metric).search(query, k, farthest)
        return self._explain(embedding, self.code_of(embedding), names[0].tolist())

    def search_text(self, text: str, k: int = 10, farthest: bool = False) -> list[Hit]:
        """By cosine. Text lies apart from all images, where the autoencoder never learned, so the
        concepts of the query are those of the mean of its best images."""
        if not text.strip():
            raise ValueError("the text is empty")
        embedding = self.encoder.embed_text([text])[0]
        best = self.cosine_index.codes(self.cosine_index.search(embedding, TEXT_EXAMPLES)[1][0])
        names = self.cosine_index.search(embedding, k, farthest)[1][0].tolist()
        return self._explain(embedding, self.code_of(best.mean(0)), names)

    def commonest_concepts(self, count: int) -> dict[int, int]:
        """The latents of the largest total strength, and how many images have each."""
        latents = self._by_latent.row_sums().argsort(descending=True, stable=True)[:count]
        uses = zip(latents.tolist(), self._by_latent.lengths[latents].tolist(), strict=True)
        return {latent: images for latent, images in uses if images}

    @torch.no_grad()
    def concept_directions(self) -> Tensor:
        """Halfway between each decoder vector and the mean of the images that use it. On a small
        collection the vector alone keeps much of its random start."""
        uses, model = self._by_latent, self.autoencoder
        sums = F.embedding_bag(
            uses.columns.long(),
            self.embeddings[:],
            uses.offsets[:-1],
            mode="sum",
            per_sample_weights=uses.values,
        )
        centred = sums - uses.row_sums()[:, None] * model.decoder_bias
        return F.normalize(model.decoder_weight) + F.normalize(centred)

    def examples(self, latent: int, count: int) -> dict[str, float]:
        """The images in which a latent is strongest."""
        column = self._by_latent[latent : latent + 1]
        values, places = column.values.topk(min(count, len(column.values)))
        names = (self.names[row] for row in column.columns[places].tolist())
        return dict(zip(names, values.tolist(), strict=True))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    @cached_property
    def _by_latent(self) -> SparseRows:
        return SparseRows.of(self.index.rows).transposed()

    def _explain(self, embedding: Tensor, query: Tensor, names: list[str]) -> list[Hit]:
        hits = []
        for name in names:
            pair = torch.stack([query, self.index.codes(name)[0]]).double()
            latents = pair.any(0).nonzero()[:, 0]
            concepts = [
                Concept(latent, self.concept_name(latent), ours, theirs, abs(ours - theirs))
                for latent, (ours, theirs) in zip(
                    latents.tolist(), pair.T[latents].tolist(), strict=True
                )
            ]
            shared = sorted(
                (c for c in concepts if c.query and c.hit), key=lambda c: -min(c.query, c.hit)
            )
            apart = sorted((c for c in concepts if not (c.query and c.hit)), key=lambda c: -c.part)
            cosine = float(torch.cosine_similarity(embedding, self.embedding_of(name), dim=0))
            hits.append(Hit(name, sum(concept.part for concept in concepts), cosine, shared, apart))
        return hits


def reasons(hit: Hit, count: int = 3) -> tuple[str, str]:
    """The strongest names shared, and apart: + if only the hit has one, - if it lacks it."""
    shared = by_name((c.name, min(c.query, c.hit)) for c in hit.shared)
    apart = by_name((c.name, c.hit - c.query) for c in hit.apart if c.name not in shared)
    signed = [f"{'+' if change > 0 else '-'}{name}" for name, change in apart.items()]
    return ", ".join(list(shared)[:count]), ", ".join(signed[:count])


def by_name(strengths: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Latents that have one name count as one concept. The strongest come first."""
    totals: dict[str, float] = defaultdict(float)
    for name, strength in strengths:
        totals[name] += strength
    return dict(sorted(totals.items(), key=lambda item: -abs(item[1])))
