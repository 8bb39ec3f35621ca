"""How the Triton kernels cut up a call: into chunks, blocks of pixels, and blocks of keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import gcd, inf, prod

from gevit_kernels.attention.problem import Problem
from gevit_kernels.sizes import ceil_div, padded

SCRATCH_FLOATS = 96 * 2**20  # 384 MiB. Less means more launches, and emptier ones.
WARP = 32
LANES = 4 * WARP
SECTOR = 8  # floats that memory moves as one
# A thread's registers hold this many scores, or this many channels of its keys.
SCORE_TILE, KEY_TILE = 32, 96
# With the maps' size compiled in, addresses cost no instructions, and a map smaller than the window
# has fewer taps. Only a layer's first few sizes get such kernels, so that images of ever new sizes
# do not compile without end.
FIXED_SHAPES = 8
# Registers for a thread, with up to so many elements. Left to itself, ptxas saves registers, even
# by spilling, and waits for a tap's loads in many small batches. The fastest on an H200:
REGISTERS = {
    1: {"normalise": 80, "weigh": 80, "differentiate": 128, "gather_keys_and_values": 72},
    4: {"normalise": 128, "weigh": 128, "differentiate": 168, "gather_keys_and_values": 128},
    8: {"normalise": 128, "weigh": 168, "differentiate": 255, "gather_keys_and_values": 128},
    inf: {"gather_keys_and_values": 128},
}


@dataclass(frozen=True, eq=False)  # each launch hashes it, and `_plan` makes each one once
class Plan:
    """The sizes that are compiled in.

    Each block of PIXELS pixels has its own scratch, so that the strides in it are constants. The
    lower-case fields say where each sheet starts there. The sheets end with an axis of pixels,
    and those of taps then with one of KEYS, which a thread moves in one instruction.
    """

    G: int
    V: int
    D: int
    K: int
    ROWS: int  # of the taps that a pixel visits: the window's, or a smaller map's
    COLUMNS: int
    TAPS: int
    SLOTS: int
    G_PAD: int
    V_PAD: int
    KEYS: int  # how many elements m a thread takes at a time
    KEY_BLOCKS: int
    PIXELS: int
    LANES: int  # threads in a program
    HEIGHT: int  # these three are 0 in the kernels for any size
    WIDTH: int
    HEADS: int
    GATHER_UNROLL: int  # elements whose loads are in flight together

    scores: int  # [key block, tap, g]: q · k in base 2, or -inf outside; later their gradient
    logits: int  # [slot, g]: q · embeddings in base 2
    peaks: int  # [v, g]: each softmax row's largest score
    inverses: int  # [v, g]: one over its total
    # Backward only:
    deltas: int  # [v, g]: Σ P dP
    grad_logits: int  # [slot, g]
    grad_weights: int  # [key block, tap, v]; not last, since its prefetch runs a tap past it
    weights: int  # [key block, tap, v]: the probabilities after dropout, summed over g
    end: int


@dataclass(frozen=True)
class Chunk:
    """Pixels `start` to `stop`, counted through the whole batch, for all heads."""

    start: int
    stop: int
    blocks: int
    splits_images: bool


def make_plans(problem: Problem) -> tuple[Plan, Plan]:
    """For any map with this one's taps, and for this size if it may have kernels of its own."""
    layer = problem.elements, problem.outputs, problem.channels, problem.window, problem.slots
    shape, fixed = (problem.height, problem.width, problem.heads), _fixed_shapes(layer)
    if len(fixed) < FIXED_SHAPES and problem.pixels > 1:  # or the layout hints fold away
        fixed.add(shape)
    if shape not in fixed:
        return (_plan(*layer, (problem.window,) * 2, (0, 0, 0), LANES),) * 2
    taps = min(problem.window, problem.height), min(problem.window, problem.width)
    return _plan(*layer, taps, (0, 0, 0), LANES), _plan(*layer, taps, shape, LANES)


@cache
def _fixed_shapes(layer: tuple[int, ...]) -> set[tuple[int, int, int]]:
    return set()


@cache
def _plan(
    elements: int,
    outputs: int,
    channels: int,
    window: int,
    slots: int,
    taps: tuple[int, int],
    shape: tuple[int, int, int],
    lanes: int,
) -> Plan:
    pixels = max(WARP // padded(elements), SECTOR)
    fitting = min(SCORE_TILE // padded(max(elements, outputs)), KEY_TILE // padded(channels))
    keys = max(min(padded(elements), 4, padded(fitting + 1) // 2), 1)
    key_blocks = ceil_div(elements, keys)
    entries = prod(taps) * key_blocks * keys
    scores = (entries + keys) * elements  # and room for the last tap's prefetch
    logits, rows = slots * elements, outputs * elements
    starts = [0]
    for size in scores, logits, rows, rows, rows, logits, entries * outputs, entries * outputs:
        starts.append(starts[-1] + ceil_div(size * pixels, WARP) * WARP)  # aligned, for vectors
    if starts[-1] >= 2**31:
        raise ValueError(
            f"a window of {window} with a group of {elements} elements is past the limit of the "
            f"triton backend: {pixels} pixels would need {starts[-1] / 2**28:.0f} GiB of scratch"
        )
    sizes = elements, outputs, channels, window, *taps, prod(taps), slots
    blocks = padded(elements), padded(outputs), keys, key_blocks, pixels, lanes
    return Plan(*sizes, *blocks, *shape, 4 if channels <= 12 else 2, *starts)


@cache
def register_limit(kernel: str, plan: Plan) -> int | None:
    is_wide = plan.D > 16 or max(plan.G, 8) < plan.V
    if is_wide or (kernel == "gather_keys_and_values" and not plan.HEIGHT):
        return 255  # all there are; the table's would spill
    return REGISTERS[min(most for most in REGISTERS if most >= plan.G)].get(kernel)


def chunks(problem: Problem, plan: Plan, block_floats: int) -> Iterator[Chunk]:
    """Cover the call with chunks of about equal size, whose scratch fits in `SCRATCH_FLOATS`."""
    # This many blocks fill whole programs, whether a thread has one g or one v.
    step = plan.LANES // gcd(plan.LANES, plan.PIXELS * plan.G, plan.PIXELS * plan.V)
    fitting = max(SCRATCH_FLOATS // (block_floats * problem.heads * step), 1) * step * plan.PIXELS
    splits_images = fitting < problem.pixels
    unit, total = 1 if splits_images else problem.pixels, problem.batch * problem.pixels
    count = ceil_div(total // unit, ceil_div(total // unit, fitting // unit)) * unit
    for start in range(0, total, count):
        stop = min(start + count, total)
        yield Chunk(start, stop, ceil_div(stop - start, step * plan.PIXELS) * step, splits_images)
