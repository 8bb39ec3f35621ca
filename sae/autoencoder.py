"""The sparse autoencoder."""

import hashlib
import operator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gevit.files import holds, read_tensors, write_tensors
from gevit_kernels import SparseRows, sparse_decode, sparse_encode
from gevit_kernels.backends import check_backend
from gevit_kernels.sparse import check_values, column_dtype
from sae import foreign
from sae.codes import Origin, as_matrix, marked
from sae.embeddings import Embeddings, as_embeddings

KIND, FORMAT_VERSION = "sae_autoencoder", 1
KINDS = "topk", "relu", "batchtopk", "jumprelu"
THRESHOLD_RATE = 0.05  # at which BatchTopK's threshold follows each batch's smallest kept value
STREAMED_ROWS = 2**15


class SparseAutoencoder(nn.Module):
    """codes = act(encoder_weight (x - decoder_bias) + encoder_bias), and
    x is about codes @ decoder_weight + decoder_bias.

    Args:
        d_in, d_sae: the widths of an embedding and of a code.
        kind: "topk" keeps each code's k largest positive values, "relu" all of them, and
            "jumprelu" those above `threshold`. "batchtopk" is "jumprelu", except that a call in
            training mode keeps the batch's largest, k to a row on average, and moves the threshold.
        encoder: describes what makes the embeddings, so that those of another can be refused.
    """

    threshold: Tensor

    def __init__(
        self,
        d_in: int,
        d_sae: int,
        kind: str = "topk",
        k: int = 32,
        *,
        encoder: str | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_backend(backend)
        if kind not in KINDS:
            raise ValueError(f"unknown kind {kind!r}; choose from {', '.join(KINDS)}")
        d_in, d_sae, k = map(operator.index, (d_in, d_sae, k))
        for width in d_in, d_sae:
            column_dtype(width)  # refuses a width that is out of range
        if kind.endswith("topk") and not 1 <= k <= d_sae:
            raise ValueError(f"k must be from 1 to d_sae, which is {d_sae}; got {k}")
        self.d_in, self.d_sae, self.kind, self.k = d_in, d_sae, kind, k
        self.encoder, self.backend = encoder, backend
        self.recipe: dict[str, Any] | None = None  # set by `train`
        directions = F.normalize(torch.randn(d_sae, d_in))
        self.encoder_weight = nn.Parameter(directions.clone())
        self.encoder_bias = nn.Parameter(torch.zeros(d_sae))
        self.decoder_weight = nn.Parameter(directions)
        self.decoder_bias = nn.Parameter(torch.zeros(d_in))
        self.register_buffer("threshold", torch.zeros(d_sae))

    def encode(self, x: Any) -> Tensor:
        """[N, d_in] -> a sparse COO tensor [N, d_sae], which an `Index` can trace to this model."""
        return self.encode_rows(x).to_coo()

    def encode_rows(self, x: Any) -> SparseRows:
        """As `encode`, in a third of the memory. Files and arrays are read a part at a time."""
        if not isinstance(x, Tensor) and len(getattr(x, "shape", ())) > 1:
            x = as_embeddings(x)
        if not isinstance(x, Embeddings):
            return marked(self._codes(x), self.origin)
        origin = self.origin
        origin.check(x.origin)
        with torch.no_grad():
            parts = [
                self._codes(x[i : i + STREAMED_ROWS]) for i in range(0, len(x) or 1, STREAMED_ROWS)
            ]
        return marked(SparseRows.join(parts), origin.filled_from(x.origin))

    def decode(self, codes: Any) -> Tensor:
        """From sparse or dense codes."""
        rows = as_matrix(codes).to(self.decoder_weight.device)
        if isinstance(rows, Tensor) and rows.requires_grad and rows.shape[1] == self.d_sae:
            return rows.to(self.decoder_weight.dtype) @ self.decoder_weight + self.decoder_bias
        return (
            sparse_decode(SparseRows.of(rows), self.decoder_weight, self.backend)
            + self.decoder_bias
        )

    def forward(self, x: Tensor) -> tuple[Tensor, SparseRows]:
        """The reconstruction, and the codes."""
        by_batch = self.kind == "batchtopk" and self.training
        codes = self._largest_of_batch(x) if by_batch else self._codes(x)
        return self.decode(codes), codes

    @property
    def settings(self) -> dict[str, Any]:
        """What it is saved with."""
        kind = "jumprelu" if self.kind == "batchtopk" else self.kind
        return {"kind": kind} | ({"k": self.k} if kind == "topk" else {})

    @property
    def fingerprint(self) -> str:
        """Tells autoencoders apart, on any device. It reads a sample of each large matrix."""
        digest = hashlib.sha256(repr(self.settings).encode())
        for tensor in self.state_dict().values():
            sample = tensor[:, 0] if tensor.dim() == 2 else tensor
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:12]

    @property
    def origin(self) -> Origin:
        return Origin(self.encoder, self.fingerprint)

    def save(self, path: str | Path) -> None:
        """One safetensors file."""
        header = self.settings | {"encoder": self.encoder, "recipe": self.recipe}
        write_tensors(Path(path), self.state_dict(), KIND, FORMAT_VERSION, header)

    def export_saelens(self, folder: str | Path) -> None:
        foreign.write_saelens(Path(folder), self.state_dict(), self.settings)

    @classmethod
    def load(cls, path: str | Path, backend: str = "auto") -> "SparseAutoencoder":
        """A file of `save`'s, a folder of SAELens or sparsify, or a Discover-then-Name `.pt`."""
        path = Path(path)
        if holds(path, KIND):
            state, settings = read_tensors(path, KIND, FORMAT_VERSION, "an autoencoder")
        else:
            state, settings = foreign.read(path)
        recipe = settings.pop("recipe", None)
        try:
            d_sae, d_in = state["encoder_weight"].shape
            with torch.random.fork_rng(devices=[]):
                model = cls(d_in, d_sae, **settings, backend=backend)
            model.load_state_dict({"threshold": model.threshold} | state)
        except (RuntimeError, KeyError) as error:
            raise ValueError(f"the tensors in {path} do not fit together: {error}") from error
        for name, tensor in model.state_dict().items():
            check_values(tensor, f"values of {name} in {path}")
        model.recipe = recipe
        return model.eval()

    def extra_repr(self) -> str:
        return f"{self.d_in}, {self.d_sae}, kind={self.kind!r}, k={self.k}"

    def _codes(self, x: Any) -> SparseRows:
        if self.kind == "topk":
            return self._activate(x, k=self.k)
        return self._activate(x, threshold=self.threshold)

    def _activate(self, x: Any, **rule: Any) -> SparseRows:
        inputs = as_matrix(x).to_dense().to(self.encoder_weight.device)
        weights = self.encoder_weight, self.encoder_bias
        return sparse_encode(
            inputs, *weights, **rule, centre=self.decoder_bias, backend=self.backend
        )

    def _largest_of_batch(self, x: Tensor) -> SparseRows:
        """Each row offers its largest few. If all of some row's are taken, they offer more."""
        offered = 4 * self.k
        while True:
            codes = self._activate(x, k=offered)
            if not (wanted := min(self.k * len(codes), len(codes.values))):
                return codes
            least, places = codes.values.detach().topk(wanted, sorted=False)
            codes = codes.where(
                torch.zeros_like(codes.values, dtype=torch.bool).index_fill_(0, places, True)
            )
            if offered >= self.d_sae or int(codes.lengths.max()) < offered:
                break
            offered *= 4
        self.threshold.lerp_(
            least.min().to(self.threshold), THRESHOLD_RATE if self.threshold.any() else 1.0
        )
        return codes
