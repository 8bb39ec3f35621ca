"""The Triton kernels of the search.

Triton cannot scatter into shared memory, so there is no inverted index here. The queries are held
dense and transposed, [column, query], and each stored row gathers its columns from them: every
load is a run of queries, and nothing is atomic. Dense rows are the case without `offsets`.

Loops of a run-time length are `while`s: Triton 3.6 cannot interpret such a `range` on NumPy 2.4.
"""

import triton
import triton.language as tl

from gevit_kernels.gpu import Pointer, Scalar, Tile, add_product, kernel, zeros_like

GROUP = tl.constexpr(32)  # rows that share a bound
DEPTH = tl.constexpr(32)
PAIRS = tl.constexpr(64)  # the side of a tile of pairwise distances


@triton.jit
def extents(offsets: Pointer, row: Tile, inside: Tile, WIDTH: tl.constexpr) -> tuple[Tile, Tile]:
    """Where each row's entries start, and how many it has."""
    if offsets is None:
        start, length = row * WIDTH, tl.where(inside, WIDTH, 0)
    else:
        start = tl.load(offsets + row, inside, other=0)
        length = (tl.load(offsets + row + 1, inside, other=0) - start).to(tl.int32)
    return start, length


@triton.jit
def entries_from(
    columns: Pointer, start: Tile, length: Tile, first: Scalar
) -> tuple[Tile, Tile, Tile]:
    """[row, DEPTH]: where each row's next entries lie, their columns, and which exist."""
    j = first + tl.arange(0, DEPTH)[None, :]
    entry, inside = start[:, None] + j, j < length[:, None]
    column = (
        entry - start[:, None] if columns is None else tl.load(columns + entry, inside, other=0)
    )
    return entry, column, inside


@triton.jit
def overlap(ours: Tile, theirs: Tile, SPARSE: tl.constexpr, COSINE: tl.constexpr) -> Tile:
    """A term of the sum that `bounds` describes."""
    if COSINE:
        term = ours * theirs
    elif SPARSE:  # the smaller magnitude, where the signs agree
        term = tl.abs(tl.clamp(ours, tl.minimum(theirs, 0.0), tl.maximum(theirs, 0.0)))
    else:
        term = tl.minimum(ours, theirs)
    return term


@triton.jit
def bound_groups(
    bounds: Pointer,  # [queries, groups]
    queries: Pointer,  # [width, query tiles * QUERIES]
    query_bases: Pointer,
    query_scales: Pointer,
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    bases: Pointer,
    scales: Pointer,
    count: Scalar,
    rows: Scalar,
    WIDTH: tl.constexpr,
    gain: Scalar,
    COSINE: tl.constexpr,
    QUERIES: tl.constexpr,  # in a tile
) -> None:
    """For each query, the least that any row of a group can score. See `bounds`."""
    group, stride = tl.program_id(0), tl.num_programs(1) * QUERIES
    row = group.to(tl.int64) * GROUP + tl.arange(0, GROUP)
    query = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    start, length = extents(offsets, row, row < rows, WIDTH)
    total = tl.zeros((GROUP, QUERIES), tl.float32)
    if QUERIES == 1:  # threads then run along the rows' entries
        first, longest, terms = 0, tl.max(length), tl.zeros((GROUP, DEPTH), tl.float32)
        while first < longest:
            entry, column, inside = entries_from(columns, start, length, first)
            ours = tl.load(queries + column.to(tl.int32) * stride + query, inside, other=0.0)
            theirs = tl.load(values + entry, inside, other=0.0)
            terms += overlap(ours, theirs, offsets is not None, COSINE)
            first += DEPTH
        total = tl.sum(terms, 1, keep_dims=True)
    elif offsets is None and COSINE:
        for first in range(0, WIDTH, DEPTH):
            j = first + tl.arange(0, DEPTH)
            theirs = tl.load(values + start[:, None] + j, j < length[:, None], other=0.0)
            ours = tl.load(queries + j[:, None] * stride + query, j[:, None] < WIDTH, other=0.0)
            total = add_product(total, theirs, ours)
    elif offsets is None:
        for first in range(0, WIDTH, DEPTH):  # in runs; see `longest_chain`
            run = zeros_like(total)
            for step in tl.range(DEPTH, loop_unroll_factor=4):
                j = first + step
                theirs = tl.load(values + start + j, j < length, other=0.0)
                ours = tl.load(queries + j * stride + query, j < WIDTH, other=0.0)
                run += overlap(ours[None, :], theirs[:, None], False, COSINE)
            total += run
    else:
        j, longest = 0, tl.max(length)
        while j < longest:
            column = tl.load(columns + start + j, j < length, other=0).to(tl.int32)
            theirs = tl.load(values + start + j, j < length, other=0.0)[:, None]
            ours = tl.load(queries + column[:, None] * stride + query)
            total += overlap(ours, theirs, True, COSINE)
            j += 1
    scale = tl.load(scales + row, row < rows, other=0.0)[:, None]
    total *= scale * (gain * tl.load(query_scales + query, query < count, other=0.0))
    least = tl.min(tl.load(bases + row, row < rows, other=float("inf"))[:, None] - total, 0)
    least += tl.load(query_bases + query, query < count, other=0.0)
    tl.store(bounds + query.to(tl.int64) * tl.num_programs(0) + group, least, query < count)


@kernel
def score_groups(
    distances: Pointer,  # [chosen, GROUP]
    owners: Pointer,  # [chosen]: a query
    groups: Pointer,  # [chosen]
    queries: Pointer,  # [queries, width]
    query_sizes: Pointer,  # float64: the L1 norm, or for cosine the sum of squares
    query_lengths: Pointer,  # how many entries are not 0
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    rows: Scalar,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
) -> None:
    """The distances from a query to a group's rows, in float64."""
    chosen = tl.program_id(0).to(tl.int64)
    query = tl.load(owners + chosen)
    row = tl.load(groups + chosen) * GROUP + tl.arange(0, GROUP)
    start, length = extents(offsets, row, row < rows, WIDTH)
    paired = tl.zeros((GROUP, DEPTH), tl.float64)
    our_size, their_size, shared = paired, paired, tl.zeros((GROUP, DEPTH), tl.int32)
    first, longest = 0, tl.max(length)
    while first < longest:
        entry, column, inside = entries_from(columns, start, length, first)
        ours = tl.load(queries + query * WIDTH + column, inside, other=0.0).to(tl.float64)
        theirs = tl.load(values + entry, inside, other=0.0).to(tl.float64)
        paired += ours * theirs if COSINE else tl.abs(ours - theirs)
        our_size += ours * ours if COSINE else tl.abs(ours)
        their_size += theirs * theirs
        shared += (ours != 0).to(tl.int32)
        first += DEPTH
    # The query's entries that the row lacks. Counting them keeps a duplicate at exactly 0.
    seen, is_whole = tl.sum(our_size, 1), tl.sum(shared, 1) == tl.load(query_lengths + query)
    rest = tl.where(is_whole, 0.0, tl.maximum(tl.load(query_sizes + query) - seen, 0.0))
    if COSINE:
        lengths = tl.sqrt((seen + rest) * tl.sum(their_size, 1))
        distance = tl.maximum(1 - tl.sum(paired, 1) / tl.where(lengths > 0, lengths, 1.0), 0.0)
    else:
        distance = tl.sum(paired, 1) + rest
    tl.store(distances + chosen * GROUP + tl.arange(0, GROUP), distance.to(tl.float32))


@triton.jit
def tile_places(across: Scalar) -> tuple[Tile, Tile]:
    tiles = tl.cdiv(across, PAIRS)
    i = (tl.program_id(0) // tiles).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    j = (tl.program_id(0) % tiles).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    return i[:, None], j[None, :]


@kernel
def all_distances(
    out: Pointer, left: Pointer, right: Pointer, lefts: Scalar, rights: Scalar, WIDTH: tl.constexpr
) -> None:
    """Both inputs are transposed, [width, rows]."""
    i, j = tile_places(rights)
    total = tl.zeros((PAIRS, PAIRS), tl.float32)
    for _ in range(WIDTH):
        ours = tl.load(left + i, i < lefts, other=0.0)
        theirs = tl.load(right + j, j < rights, other=0.0)
        total += tl.abs(ours - theirs)
        left += lefts
        right += rights
    tl.store(out + i * rights + j, total, (i < lefts) & (j < rights))


@kernel
def distance_gradient(
    out: Pointer,
    left: Pointer,
    right: Pointer,
    weights: Pointer,  # [rights, lefts]
    lefts: Scalar,
    rights: Scalar,
    WIDTH: tl.constexpr,
) -> None:
    i, j = tile_places(WIDTH)
    inside = (i < lefts) & (j < WIDTH)
    ours = tl.load(left + i * WIDTH + j, inside, other=0.0)
    total = tl.zeros((PAIRS, PAIRS), tl.float32)
    while rights > 0:
        weight = tl.load(weights + i, i < lefts, other=0.0)
        theirs = tl.load(right + j, j < WIDTH, other=0.0)
        total += tl.where(ours > theirs, weight, tl.where(ours < theirs, -weight, 0.0))
        weights += lefts
        right += WIDTH
        rights -= 1
    tl.store(out + i * WIDTH + j, total, inside)
