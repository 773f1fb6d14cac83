"""From a signature to its logarithm, in plain PyTorch. This work does not grow with the length of the path."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.dynamo_api import constant_when_compiled
from burnish.ops.signature.lyndon import Word, bracket_coordinates, lyndon_words
from burnish.ops.signature.reference import Levels, outer

_tables: dict[tuple[int, int, str, torch.device], tuple[Tensor, Tensor]] = {}


def truncated_logarithm(signature: Tensor, channels: int, depth: int, basis: str) -> Tensor:
    """log(1 + s) = s (1 - s (1/2 - s (1/3 - ...))). Each bracket needs one level fewer than the one around it."""
    s = signature.split([channels**level for level in range(1, depth + 1)], dim=-1)
    inner: Levels = []
    for power in range(depth, 0, -1):
        inner = [
            functools.reduce(torch.sub, (outer(s[k], inner[top - 1 - k]) for k in range(top)), s[top] / power)
            for top in range(len(inner) + 1)
        ]
    expanded = torch.cat(inner, dim=-1)
    if basis == "expanded":
        return expanded
    places, weights = _coordinates(channels, depth, basis, signature.device)
    return expanded.index_select(-1, places[:, 0]) if basis == "words" else (expanded[..., places] * weights).sum(-1)


@constant_when_compiled
def _coordinates(channels: int, depth: int, basis: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each coordinate is a weighted sum over places in the expanded logarithm. Both tables are [coordinates, terms].

    They are kept for good, since a CUDA graph may hold their addresses.
    """
    if (key := (channels, depth, basis, device)) in _tables:
        return _tables[key]
    words = lyndon_words(channels, depth)
    rows = bracket_coordinates(words) if basis == "brackets" else [{word: 1} for word in words]
    place = {word: functools.reduce(lambda at, letter: (at + 1) * channels + letter, word, -1) for word in words}
    terms = max(map(len, rows))
    padded = [
        [(place[each], weight) for each, weight in row.items()] + [(place[word], 0)] * (terms - len(row))
        for word, row in zip(words, rows, strict=True)
    ]
    with torch.inference_mode(False):  # or no later call could save them for its backward
        places, weights = torch.tensor(padded, device=device).permute(2, 0, 1).contiguous()
    if type(places) is Tensor:  # and not a tracer's stand-in
        _tables[key] = places, weights
    return places, weights


def projected_logarithm(signature_at: Callable[[list[Word]], Tensor], words: Sequence[Word]) -> Tensor:
    """The logarithm at a word needs the signature only at the word's runs of consecutive letters.

    With M[i, j] the signature at word[i:j] for i < j, it is log(1 + M)[0, len(word)].
    """
    depth, runs = max(map(len, words)), dict[Word, int]()
    table = [
        [
            [runs.setdefault(word[i:j], len(runs)) if i < j <= len(word) else -1 for j in range(depth + 1)]
            for i in range(depth + 1)
        ]
        for word in words
    ]
    values = F.pad(signature_at(list(runs)), (0, 1))  # the zero at place -1
    matrices = values[..., torch.tensor(table, device=values.device)]
    total = row = matrices[..., 0, :]
    for power in range(2, depth + 1):
        row = -(row[..., None] * matrices).sum(-2)
        total = total + row / power
    return total[..., list(range(len(words))), [len(word) for word in words]]
