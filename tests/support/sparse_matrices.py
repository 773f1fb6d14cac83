"""What the tests of sparse products run in the emulator's process. Arrays go in and out, since tensors may not."""

from unittest import mock

import torch

from burnish.ops import SparsePlan, spgemm
from burnish.ops.registration import OPS
from burnish.ops.spgemm import launch, op
from burnish.ops.spgemm.launch import Csr
from burnish.ops.spmm.entries import Entries
from burnish.ops.spmm.plan import layouts_of


def as_tensor(matrix, device="cpu"):
    """SciPy's CSR as it is, with any repeated, unsorted or zero entries."""
    parts = map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False).to(device)


def planned_product(matrix, x, planned_channels, format, device):
    plan = SparsePlan(as_tensor(matrix, device), planned_channels, backward=False, format=format)
    args = torch.tensor(x, device=device)[None], matrix.shape[0], *layouts_of(plan).values()
    return OPS["spmm"](*args, kernel=OPS["spmm"].op.choose(*args).name)[0][0].cpu().numpy()


def sparse_product(a, b, device):
    left = as_tensor(a, device)
    with mock.patch.object(op, "_has_kernels", return_value=True):
        out = spgemm(left, left if b is a else as_tensor(b, device)).cpu()
    return [each.numpy() for each in (out.crow_indices(), out.col_indices(), out.values())]


def is_surveyed_as_tidy(starts, columns, device):
    """Of a matrix with three columns."""
    parts = torch.tensor(starts), torch.tensor(columns), torch.ones(len(columns))
    matrix, eye = (
        Csr(*(each.to(device) for each in parts), 3),
        Csr.of(Entries.of(torch.eye(3, device=device).to_sparse())),
    )
    return [launch.spgemm(*pair) is not None for pair in ((matrix, eye), (eye, matrix))]
