"""What the tests of the attention ops run in the interpreter's process. Each function takes the device last."""

from functools import partial
from unittest import mock

import torch

import burnish.ops  # noqa: F401  (fills OPS)
from burnish.ops.attention import tiles
from burnish.ops.attention.reference import dense
from burnish.ops.declaration import Sampler
from burnish.ops.native_sparse_attention import band, pieces
from burnish.ops.native_sparse_attention.cases import layer
from burnish.ops.offloaded import transfer
from burnish.ops.registration import OPS
from burnish.ops.sparse_attention.cases import listed
from burnish.ops.sparse_attention.teams import plan
from burnish.ops.trial import Trial


def drawn(name, draw, device):
    return list(OPS[name].op.bound(draw(Sampler.seeded(0, torch.device(device)))))


def fault(name, args, kernel=None):
    op = OPS[name].op
    return Trial(op, args).check(partial(OPS[name], kernel=kernel or op.choose(*args).name), op.has_backward).fault


def teams_of(indices, pages, team, device):
    """For each team of the first head: its members, and its union as pairs of page and bits, or None."""
    teams = plan(torch.tensor(indices).to(device), pages, team)
    order, sizes, unions, bits = (each[0, 0].tolist() for each in teams[:4])
    return [
        (
            order[at * team : at * team + team],
            list(zip(unions[at], bits[at], strict=True))[:size] if size >= 0 else None,
        )
        for at, size in enumerate(sizes)
    ]


def shared_fault(page_size, fp8, device):
    """Of a causal call in which some teams share and some do not, and how many do."""
    args = drawn("sparse_attention", listed(1, 70, 150 * page_size, 4, 1, 16, 5, page_size, 0.95, fp8=fp8), device)
    args[3][:, 69, :, 1], args[5] = args[3][:, 69, :, 0], True
    sizes = plan(args[3], 150, 16).sizes
    return fault("sparse_attention", args, "shared"), int((sizes > 0).sum()), int((sizes < 0).sum())


def fault_in_runs(device):
    """With several runs that straddle sequences, several pieces a segment, and blocks of two tiles."""
    args = drawn("native_sparse_attention", layer(2, 35, 2, 1, 16, 1, 32, 20), device)
    with mock.patch.multiple(pieces, MOST_KEYS=16, MOST_PART_ELEMENTS=3200, _PIECE_ROWS=48):
        return fault("native_sparse_attention", args)


def selections_differ(device):
    """In how many places the kernel, in several runs, differs from the reference."""
    args = OPS["select_blocks"].op.arguments("odd", torch.device(device))
    with mock.patch.object(band, "_MOST_IMPORTANCES", 1):
        return int((OPS["select_blocks"](*args, kernel="tiles")[0] != OPS["select_blocks"].op.reference(*args)).sum())


def fault_as_on_ampere(name, case, device):
    """With pointers in place of descriptors, and without an FP8 type."""
    with mock.patch.object(tiles, "target_arch", lambda: 80):
        return fault(name, OPS[name].op.arguments(case, torch.device(device)))


def fault_far_apart(name, case, place, device):
    """With one argument's last tokens more than 2^31 elements after its first. The gaps are never touched."""
    args = list(OPS[name].op.arguments(case, torch.device(device)))
    batch, tokens, heads, dim = args[place].shape
    apart = (2**31 // (tokens // 2) // 16 + 1) * 16
    room = args[place].new_empty(tokens * apart)
    args[place] = room.as_strided(args[place].shape, (heads * dim, apart, dim, 1)).copy_(args[place])
    assert batch * heads * dim <= apart
    return fault(name, args)


def fp8_errors(tokens, device):
    """Against exact attention: the kernel's and the reference's, over the first tile and over the last."""
    q, k, v = (
        Sampler.seeded(seed, torch.device(device)).normal(1, tokens, 1, 32, dtype=torch.float16) for seed in (0, 1, 2)
    )
    v += 1
    exact = dense(q.double(), k.double(), v.double(), True, None)
    found = (
        OPS["fp8_attention"](q, k, v, True, None, 1, "fp8", kernel=each)[0] for each in ("near-and-far", "reference")
    )
    return [
        [float((each - exact)[:, rows].norm() / exact[:, rows].norm()) for rows in (slice(128), slice(-128, None))]
        for each in found
    ]


def encodes_as_the_reference(name, dtype, options, device):
    """Bit for bit, on ties, zeros, tiny and huge blocks, and blocks that are not finite."""
    x = Sampler.seeded(0, torch.device(device)).normal(64, 32)
    x[:32] = (x[:32] * 16).round() / 16
    x[32], x[33, 0], x[34, 0], x[35, 0] = 0, torch.inf, torch.nan, -0.0
    x[36] *= torch.finfo(dtype).tiny
    x[37] *= torch.finfo(dtype).max / 8
    op, x = OPS[name].op, x.to(dtype)
    found = OPS[name](x, *options, kernel=op.kernels[0].name)
    torch.testing.assert_close(found, list(op.reference(x, *options)), rtol=0, atol=0, equal_nan=True)
    return True


def moved_rows(device):
    source, target = torch.arange(12.0).view(4, 3), torch.zeros(3, 3, device=device)
    source = source.pin_memory() if device == "cuda" else source
    transfer.launch(source, target, *torch.tensor([[3, -1, 1, 2], [0, 1, 2, -1]], device=device))
    return target[:, 1].tolist()
