"""The declaration, and the functions that users call."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_shape
from burnish.ops.declaration import Op, moved_bytes
from burnish.ops.registration import register
from burnish.ops.signature import passes, reference, scan, walk
from burnish.ops.signature.cases import CASES
from burnish.ops.signature.logarithm import projected_logarithm, truncated_logarithm
from burnish.ops.signature.lyndon import Word
from burnish.ops.signature.peers import PEERS

Rows = Tensor | Sequence[Sequence[int]]

_DTYPES = (torch.float32, torch.float64)
_BASES = ("words", "brackets", "expanded")


def signature(
    path: Tensor,
    depth: int | None = None,
    *,
    words: Rows | None = None,
    windows: Rows | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """The iterated integrals of the piecewise linear paths through the points of `path`.

    path: [batch, points, channels], in float32 or float64
    depth: gives every word of up to that many letters, as iisignature's `sig` orders them, without the leading 1
    words: in place of a depth, gives these words only, in their order. A word is a sequence of channels
    windows: pairs (start, end), each of which gives the signature of path[:, start:end]
    lengths: [batch], how many points of each path count

    The output is [batch, words], or [batch, windows, words]. Lists are checked and copied to the device on every call.
    Integer tensors are not read by the host: windows and lengths are cut to the path, and a row of words
    [words, letters] ends at its first entry that is no channel, such as -1.

    >>> corner = torch.tensor([[[0.0, 0.0], [2.0, 0.0], [2.0, 3.0]]])
    >>> burnish.ops.signature(corner, 2)
    tensor([[2.0000, 3.0000, 2.0000, 6.0000, 0.0000, 4.5000]])
    >>> burnish.ops.signature(corner, words=[(0, 1), (1,)], windows=[(0, 3), (1, 3)]).tolist()
    [[[6.0, 3.0], [0.0, 3.0]]]
    """
    _check_request(path, depth, words, lengths)
    if words is not None:
        words = words if isinstance(words, Tensor) else _word_table(_spelled(words, path.shape[2]), path.device)
        require_dimensions("[words, letters]", words=words)
        depth = words.shape[1]
    if windows is not None and not isinstance(windows, Tensor):
        windows = _window_table(windows, path)
    return _OP(path, depth, words, windows, lengths)[0]


def log_signature(
    path: Tensor,
    depth: int | None = None,
    *,
    basis: Literal["words", "brackets", "expanded"] = "words",
    words: Sequence[Sequence[int]] | None = None,
    windows: Rows | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """The tensor logarithm of `signature`, whose arguments it shares. Chosen `words` need not be Lyndon words.

    basis: "words" gives the coefficients of the Lyndon words, as Signatory does by default. "brackets" gives the
    coordinates in the Lyndon basis, as iisignature's `logsig` does. "expanded" gives the coefficients of all words.

    >>> corner = torch.tensor([[[0.0, 0.0], [2.0, 0.0], [2.0, 3.0]]])
    >>> burnish.ops.log_signature(corner, 2)  # the increments, and the Lévy area
    tensor([[2., 3., 3.]])
    """
    _check_request(path, depth, words, lengths)
    if basis not in _BASES:
        raise BurnishError(f"basis is {basis!r}, and must be one of {', '.join(map(repr, _BASES))}.")
    if depth is not None:
        return truncated_logarithm(
            signature(path, depth, windows=windows, lengths=lengths), path.shape[2], depth, basis
        )
    if basis == "brackets":
        raise BurnishError("Chosen words give coefficients of words. For the basis 'brackets', give a depth.")
    spelled = _spelled(words, path.shape[2])
    return projected_logarithm(lambda runs: signature(path, words=runs, windows=windows, lengths=lengths), spelled)


def _check_request(path: Tensor, depth: int | None, words: Rows | None, lengths: Tensor | None) -> None:
    for name, each in {"path": path, "lengths": path if lengths is None else lengths}.items():
        if not isinstance(each, Tensor):
            raise BurnishError(f"{name} is a {type(each).__name__}, and must be a tensor.")
    if depth is not None and not hasattr(depth, "__index__"):
        raise BurnishError(f"depth is {depth!r}, and must be an integer.")
    require_dimensions("[batch, points, channels]", path=path)
    if (depth is None) == (words is None):
        raise BurnishError("Give either a depth, for all words up to it, or the words themselves.")


def _integer_rows(name: str, rows: Any) -> list[Word]:
    try:
        return [tuple([operator.index(each) for each in row]) for row in rows]
    except TypeError:
        raise BurnishError(f"{name} must be a sequence of sequences of integers, such as [(0, 1), (1, 2)].") from None


def _spelled(words: Any, channels: int) -> list[Word]:
    if not (spelled := _integer_rows("words", words)):
        raise BurnishError("words is empty, and must have at least one.")
    for word in spelled:
        if not word or min(word) < 0 or max(word) >= channels:
            raise BurnishError(
                f"The word {word} must have one or more letters, each a channel from 0 to {channels - 1}."
            )
    return spelled


def _word_table(words: list[Word], device: torch.device) -> Tensor:
    depth = max(map(len, words))
    return torch.tensor([word + (-1,) * (depth - len(word)) for word in words], device=device)


def _window_table(windows: Sequence[Sequence[int]], path: Tensor) -> Tensor:
    pairs, points = _integer_rows("windows", windows), path.shape[1]
    for pair in pairs:
        if len(pair) != 2 or not 0 <= pair[0] < pair[1] <= points:
            raise BurnishError(f"The window {pair} must be (start, end), with 0 <= start < end <= {points} points.")
    return torch.tensor(pairs, dtype=torch.int64, device=path.device).view(len(pairs), 2)


def _check(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, lengths: Tensor | None) -> None:
    require_dtype(_DTYPES, path=path)
    require_dtype([torch.int32, torch.int64], words=words, windows=windows, lengths=lengths)
    require_dimensions("[batch, points, channels]", path=path)
    require_shape("[batch]", path.shape[:1], lengths=lengths)
    if depth < 1 or path.shape[2] < 1:
        raise BurnishError(f"the depth is {depth} and the path has {path.shape[2]} channels. Both must be at least 1.")
    if words is not None:
        require_shape("[words, depth]", (*words.shape[:1], depth), words=words)
    elif passes.width(path.shape[2], depth, None) >= 2**40:
        raise BurnishError(
            f"{path.shape[2]} channels have over 2^40 words up to depth {depth}. Choose some as `words`."
        )
    if windows is not None:
        require_shape("[windows, 2]", (*windows.shape[:1], 2), windows=windows)


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """A step is an outer product, of one multiply-add for each word. Its backward is two more.

    Shapes do not say how long windows are, so they count as if they covered the path once.
    """
    path = args[0]
    flops = 2 * path.shape[0] * max(path.shape[1] - 1, 0) * outputs[0].shape[-1]
    return Cost(moved_bytes(args, outputs, backward), 3 * flops if backward else flops, path.dtype)


_OP = register(
    Op(
        reference.signature,
        check=_check,
        outputs=passes.outputs,
        kernels=[*walk.KERNELS, scan.KERNEL],
        choose=lambda *args: scan.KERNEL if scan.suits(*args) else walk.choose(*args),
        cases=CASES,
        cost=_cost,
        peers=PEERS,
        dtypes=_DTYPES,
        compilable=False,
        ragged="lengths",
        deterministic=False,
        limits=walk.LIMITS,
        cards=["H100", "H200"],
    )
)
