import doctest
from unittest import mock

import pytest
import torch

import burnish
from burnish.codegen.build import build_launches
from burnish.ops import HashTable, unique
from burnish.ops.cuda_source import CudaSource
from burnish.ops.hashing import probing, reference
from burnish.ops.hashing.partitions import PARTITIONS, Partitions

from support.graphs import HOPPER
from support.hashing import WITH_KERNELS, emulate, kernel_device


@pytest.fixture(params=["cpu", *WITH_KERNELS])
def device(request, monkeypatch):
    return kernel_device(request.param, monkeypatch)


def numbered(known, keys):
    """By a dict, which it extends."""
    return [known.setdefault(str(key), len(known)) for key in keys.tolist()]


def rows(count):
    return torch.randint(-4, 4, (3, count), dtype=torch.int32).T


@pytest.mark.parametrize("draw", [lambda count: torch.randint(-300, 300, (count,)) << 40, rows], ids=["keys", "rows"])
def test_unique_is_torchs_in_the_order_of_first_occurrence(draw, device):
    keys = draw(900).to(device)
    found, inverse, counts = unique(keys, return_inverse=True, return_counts=True)
    assert inverse.tolist() == numbered({}, keys) and torch.equal(found[inverse], keys)
    ascending, true_counts = keys.unique(dim=0, return_counts=True)
    assert len(found) == len(ascending) and torch.equal(
        counts, true_counts[found.unique(dim=0, return_inverse=True)[1]]
    )
    assert torch.equal(unique(keys), found) and torch.equal(unique(keys, return_counts=True)[1], counts)
    assert [len(each) for each in unique(keys[:0], return_inverse=True, return_counts=True)] == [0, 0, 0]


def unmixed(hashes):
    """The keys that have these hashes in `partitions.cu`."""

    def key(x):
        for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            x = (x ^ x >> shift ^ x >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
        return x - (x >> 63 << 64)

    return torch.tensor(list(map(key, hashes)))


def assert_as_the_reference(design, keys):
    assert torch.equal(design.first_positions(keys), reference.first_occurrences(keys))
    found, inverse = reference.distinct(keys)
    assert all(map(torch.equal, design.distinct(keys, True), (found, inverse)))
    assert torch.equal(design.distinct(keys, False)[0], found)


@pytest.mark.parametrize("where", WITH_KERNELS)
@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randint(0, 1500, (4500,)) << 40,
        lambda: torch.randint(-1, 1, (2049,)),
        lambda: unmixed([*range(2**64 - 700, 2**64), 0, 2**63, 2**63 - 1]).repeat(2),
    ],
    ids=["three tiles", "two values", "a partition overflows"],
)
def test_partitions_find_the_first_of_each_key(draw, where, monkeypatch):
    assert_as_the_reference(Partitions(slots=512, tile=2048), draw().to(kernel_device(where, monkeypatch)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "values", "count"),
    [(torch.int64, 2**25, 2**25 + 5), (torch.int32, 2**20, 2**24), (torch.int8, 16, 10**6), (torch.bool, 2, 10**5)],
)
def test_many_keys_in_partitions(dtype, values, count):
    keys = torch.randint(values, (count,), device="cuda").to(dtype)
    if reason := PARTITIONS.declines(keys):
        pytest.skip(reason)
    assert_as_the_reference(PARTITIONS, keys)


def test_a_table_numbers_rows_as_a_dict_does(device):
    table, known = HashTable(512, 3, dtype=torch.int32, device=device), {}
    for count in (100, 0, 300, 1):
        keys = rows(count).to(device)
        assert table.find(keys).tolist() == [known.get(str(key), -1) for key in keys.tolist()]
        assert table.insert(keys).tolist() == numbered(known, keys)
    assert list(map(str, table.keys.tolist())) == list(known)
    assert table.find(table.keys[:6].view(2, 3, 3)).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_no_key_is_reserved(device):
    table, keys = HashTable(4, device=device), torch.tensor([0, -1, 2**63 - 1, -(2**63)], device=device)
    assert table.find(keys).tolist() == [-1] * 4
    assert table.insert(keys).tolist() == table.find(keys).tolist() == [0, 1, 2, 3] and table.find(keys[1]) == 1


@pytest.mark.parametrize("stride", [1, 2**32, 0x9E3779B97F4A7C15 >> 12])
def test_nothing_is_dropped_up_to_the_last_key(stride, device):
    table, keys = HashTable(1947, device=device), torch.arange(2100, device=device) * stride
    assert table._slots is None or table.capacity / len(table._slots.words) > 0.969
    for some in torch.arange(1947, device=device).split(1000):
        assert torch.equal(table.insert(keys[some]), some)
    assert table.find(keys).tolist() == [*range(1947), *[-1] * 153]


@pytest.mark.parametrize("too_many", [1, 700])
def test_a_full_table_is_an_error_and_stays_as_it_was(too_many, device):
    table, keys = HashTable(300, device=device), torch.randperm(300 + too_many, device=device)
    table.insert(keys[:200])
    with pytest.raises(burnish.BurnishError, match="is full: it holds 200 keys of 300"):
        table.insert(keys)
    assert len(table) == 200 and table.find(keys).tolist() == [*range(200), *[-1] * (100 + too_many)]
    assert table.insert(keys[-100:].repeat(2)).tolist() == [*range(200, 300)] * 2


def test_a_long_batch_is_added_in_turns_or_not_at_all(device, monkeypatch):
    monkeypatch.setattr(probing, "_LEAST_TURN", 1)
    table, keys = HashTable(50, device=device), torch.randint(0, 50, (300,), device=device).sort().values
    with pytest.raises(burnish.BurnishError, match="is full"):
        table.insert(torch.cat([keys, keys + 1]))
    assert (table.find(keys) == -1).all() and table.insert(keys).tolist() == numbered({}, keys)


def test_an_insertion_that_runs_out_of_memory_leaves_no_trace(monkeypatch):
    emulate(monkeypatch)
    table, keys = HashTable(20, device="cpu"), torch.arange(20)
    table.insert(keys[:5])
    with mock.patch.object(probing.Slots, "_ranked", side_effect=MemoryError), pytest.raises(MemoryError):
        table.insert(keys)
    assert table._slots.words.count_nonzero() == 5 and torch.equal(table.insert(keys), keys)


def test_neither_the_threads_order_nor_equal_hashes_change_a_number(monkeypatch):
    """Later keys run first here, and there are only eight hashes."""
    emulate(monkeypatch)
    backwards = "#define thread_in_grid() (threads_in_grid() - 1 - thread_in_grid())\n"
    weak = probing.SOURCE._text.replace("return x;", "return x & 7ull << 61;")
    assert weak != probing.SOURCE._text
    monkeypatch.setattr(probing, "SOURCE", CudaSource(backwards + weak))
    table, known, keys = HashTable(60, device="cpu"), {}, torch.randint(0, 60, (400,))
    for some in (keys[:30], keys):
        assert table.insert(some).tolist() == numbered(known, some) == table.find(some).tolist()
    assert table.find(keys[:9] + 60).tolist() == [-1] * 9


@pytest.mark.parametrize(("dtype", "width"), [(torch.bool, 5), (torch.int16, 2), (torch.int64, 40)])
def test_other_keys_compile_without_spills(dtype, width):
    keys = torch.empty(100, width, dtype=dtype, device="meta")
    (binary,) = build_launches(lambda: probing.Slots(100, keys.device).find(keys, keys), 90)
    assert not binary.objection(HOPPER)


def test_the_most_partitions_fit_hopper():
    keys = torch.empty(2**26, dtype=torch.int64, device="meta")
    assert not any(each.objection(HOPPER) for each in build_launches(lambda: PARTITIONS.first_positions(keys), 90))


@pytest.mark.gpu
def test_a_large_table_fills_to_the_last_key_and_refuses_one_more():
    table, keys = HashTable(1 << 24), torch.randperm((1 << 24) + 1, device="cuda") << 20
    with pytest.raises(burnish.BurnishError, match="is full"):
        table.insert(torch.cat([keys, -keys]))
    numbers = torch.arange(1 << 24, device="cuda")
    assert torch.equal(table.insert(keys[:-1].repeat(2)), numbers.repeat(2))
    assert torch.equal(table.find(keys[:-1]), numbers) and table.find(keys[-1]) == -1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: unique(t(3)), "unique: keys are fp32"),
        (lambda t: unique(t(3, 2, 2).int()), r"shape \[3, 2, 2\]"),
        (lambda t: HashTable(0, device="cpu"), "capacity is 0"),
        (lambda t: HashTable(5, 0, device="cpu"), "width is 0"),
        (lambda t: HashTable(5, device="cpu").insert(t(3).int()), "keys is int32, and must be int64"),
        (lambda t: HashTable(5, 3, device="cpu").find(t(3, 2).long()), r"must have \[..., 3\]"),
        (lambda t: HashTable(5, device="cpu").find(t(3, device="meta").long()), "on meta and the table on cpu"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(burnish.BurnishError, match=words):
        call(torch.ones)


@pytest.mark.parametrize("name", ["unique", "HashTable", "TsdfVolume", "kmeans"])
def test_the_example_runs(name):
    names = {"torch": torch, "burnish": burnish}
    example = doctest.DocTestParser().get_doctest(getattr(burnish.ops, name).__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_a_compiled_function_leaves_deduplication_out_of_its_graphs():
    graphs = []

    def backend(module, inputs):
        graphs.append(module.code)
        return module

    compiled = torch.compile(lambda keys: unique(keys // 2) + 1, backend=backend)
    assert sorted(compiled(torch.tensor([8, 2, 9, 3, 4])).tolist()) == [2, 3, 5]
    assert len(graphs) == 2 and not any("burnish" in code for code in graphs)
