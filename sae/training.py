"""Training an autoencoder, and measuring one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gevit.seeding import seeded
from gevit_kernels.sizes import ceil_div
from sae.autoencoder import SparseAutoencoder
from sae.batches import Stream
from sae.embeddings import as_embeddings
from sae.whitening import Whitening

WHITENING_ROWS = 2**14
SPIRE_L1 = 3e-5
REVIVALS = 8  # evenly through the steps, and none in the last quarter
DECAY_SHARE = 0.2  # of the steps, at the end, over which the rate falls to 0


@dataclass(frozen=True)
class Quality:
    unexplained_variance: float  # the squared error over the rows' own variance
    l0: float  # active latents in a row
    dead_share: float  # of the latents, that none of the rows uses
    rows: int

    def __str__(self) -> str:
        return (
            f"On {self.rows:,} held-out rows: {self.unexplained_variance:.1%} of the variance "
            f"unexplained, L0 {self.l0:.1f}, {self.dead_share:.1%} of the latents dead"
        )


@torch.no_grad()
def measure(model: SparseAutoencoder, x: Tensor) -> Quality:
    codes = model.encode_rows(x)
    error = (model.decode(codes).to(x.device) - x).square().sum()
    mean = x.mean(0) if len(x) > 1 else model.decoder_bias.to(x.device)
    unexplained = float(error / (x - mean).square().sum())
    dead_share = 1 - len(codes.columns.unique()) / model.d_sae
    return Quality(unexplained, len(codes.values) / len(x), dead_share, len(x))


class Trainer:
    """Adam on the mean squared error, plus `l1` times a code's sum."""

    def __init__(self, model: SparseAutoencoder, rate: float, l1: float, scale: float = 1) -> None:
        self.model, self.l1, self.scale = model, l1, scale
        weights = [model.encoder_weight, model.decoder_weight]
        biases = [model.encoder_bias, model.decoder_bias]
        # Biases are in the data's units, and weights are not.
        groups = [{"params": weights, "lr": rate}, {"params": biases, "lr": rate * scale}]
        self.optimizer = torch.optim.Adam(groups, eps=1e-12, fused=True)
        self.fired = torch.zeros_like(model.threshold, dtype=torch.bool)

    def step(self, x: Tensor) -> Tensor:
        reconstruction, codes = self.model(x)
        loss = F.mse_loss(reconstruction, x)
        if self.l1:
            loss = loss + self.l1 * codes.values.sum() / len(x)
        self.optimizer.zero_grad()
        (loss / self.scale**2).backward()
        with torch.no_grad():
            vectors, grad = self.model.decoder_weight, self.model.decoder_weight.grad
            assert grad is not None
            # Adam would spend its step on the length, which is about to be undone.
            grad.addcmul_(vectors, torch.linalg.vecdot(grad, vectors)[:, None], value=-1)
            self.optimizer.step()
            vectors.div_(vectors.norm(dim=1, keepdim=True))
            self.fired[codes.columns.int()] = True
        return loss.detach()

    @torch.no_grad()
    def revive(self, x: Tensor, generator: torch.Generator) -> None:
        """Point latents that have not fired since the last call at the worst errors in `x`."""
        model, dead = self.model, (~self.fired).nonzero()[: len(x), 0]
        self.fired.zero_()
        codes = model.encode_rows(x)
        errors = x - model.decode(codes)
        chances = (errors / self.scale).square().sum(1).square().cpu()
        if not len(dead := dead[: int(chances.count_nonzero())]):
            return
        rows = chances.multinomial(len(dead), generator=generator).to(x.device)
        directions = F.normalize(errors[rows], eps=1e-30)
        # It fires on its row as strongly as a usual latent, and hardly on the average row.
        usual = codes.values.median() if len(codes.values) else errors.norm(dim=1).median()
        reach = torch.linalg.vecdot(x[rows] - model.decoder_bias, directions)
        strength = model.encoder_weight.norm(dim=1).median()
        model.decoder_weight[dead], model.encoder_weight[dead] = directions, strength * directions
        model.encoder_bias[dead] = (usual - strength * reach).clamp(max=0)
        for parameter in model.decoder_weight, model.encoder_weight, model.encoder_bias:
            self.optimizer.state[parameter]["exp_avg"][dead] = 0


@torch.enable_grad()
def train(
    embeddings: Any,
    d_sae: int | None = None,
    kind: str = "topk",
    k: int = 32,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    l1: float | None = None,
    whiten: float = 0,
    seed: int = 0,
    device: torch.device | str | None = None,
    on_step: Callable[[int, int], None] | None = None,
) -> tuple[SparseAutoencoder, Quality]:
    """A trained autoencoder on the CPU, and its quality on rows that it did not see.

    `embeddings` is a matrix, a memory map or `Embeddings`. What is left out is chosen from their
    number. `whiten` is the power of a `Whitening`; the decoder's vectors then have unit length
    only in the whitened space. `on_step` is given the steps done and their total.
    """
    embeddings = as_embeddings(embeddings)
    given = {
        "d_sae": d_sae,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    for name, value in given.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, got {value}")
    if kind == "jumprelu":
        raise ValueError("a JumpReLU autoencoder is trained as the kind 'batchtopk'")
    generator = torch.Generator().manual_seed(seed)
    stream = Stream(embeddings, generator)
    count, width = stream.training_rows, embeddings.width
    d_sae = d_sae or 8 * max(width, k)
    batch_size = batch_size or min(max(count // 16, 256), 4096)
    steps = steps or min(max(30 * count // batch_size, 300), 10_000)
    with seeded(seed):
        model = SparseAutoencoder(width, d_sae, kind, k, encoder=embeddings.origin.encoder)
    model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    batches = (batch.to(model.threshold.device) for batch in stream.batches(batch_size))
    if whiten:
        sample = islice(batches, ceil_div(min(count, WHITENING_ROWS), batch_size))
        whitening = Whitening.fit(torch.cat(list(sample)), whiten)
        batches = (batch @ whitening.matrix for batch in batches)
    scale = _start_from(model, next(batches))
    rate = learning_rate or (5e-4 if kind == "relu" else 1e-3)
    if l1 is None:
        l1 = SPIRE_L1 if kind == "relu" else 0.0
    trainer = Trainer(model, rate, l1, scale)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        trainer.optimizer, lambda step: min((1 - step / steps) / DECAY_SHARE, 1)
    )
    for step, batch in zip(range(1, steps + 1), batches, strict=False):
        if not trainer.step(batch).isfinite():
            raise FloatingPointError(f"the loss is not finite at step {step}; lower the rate")
        schedule.step()
        if step % max(steps // REVIVALS, 1) == 0 and step <= 0.75 * steps:
            trainer.revive(batch, generator)
        if on_step:
            on_step(step, steps)
    if whiten:
        whitening.fold_into(model)
    quality = measure(model.eval(), stream.held_out())
    model.zero_grad()
    model.recipe = {"k": model.k, "whiten": float(whiten), "steps": int(steps), "seed": seed}
    return model.cpu(), quality


@torch.no_grad()
def _start_from(model: SparseAutoencoder, x: Tensor) -> float:
    """Centre it, and shrink the encoder to the best fit. Returns the spread of the entries."""
    model.decoder_bias.copy_(x.mean(0))
    centred, guess = x - model.decoder_bias, model(x)[0] - model.decoder_bias
    if (fit := (guess * centred).sum() / guess.square().sum()) > 0:
        model.encoder_weight.mul_(fit)
        model.threshold *= fit
    return float(centred.square().mean().sqrt()) or 1.0
