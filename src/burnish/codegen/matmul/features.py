"""What the learned ranker sees of a tiling: how it fills the card, keeps loads in flight, and moves bytes."""

from burnish.codegen.matmul.spec import Matmul
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.sizes import cdiv
from burnish.core.device import Card

SM_REGISTERS = 1 << 16
OTHER_REGISTERS = 40  # that a thread holds besides its sums, roughly


def features(matmul: Matmul, tiling: Tiling, card: Card) -> dict[str, float]:
    """`matmul` is as it was given, and not yet oriented."""
    matmul = tiling.oriented(matmul)
    tiles, steps, stage_bytes = tiling.tiles(matmul), tiling.steps(matmul), tiling.stage_bytes(matmul)
    jobs, sums, threads = tiles * tiling.splits, tiling.block_m * tiling.block_n * matmul.products, 32 * tiling.warps
    fit = min(card.shared_bytes // (tiling.stages * stage_bytes), SM_REGISTERS // (sums + OTHER_REGISTERS * threads))
    turns = cdiv(jobs, card.processors)
    resident = max(min(fit, turns), 1) if tiling.form == "tiled" else 1
    rows = sum(each.batches * each.sizes[1] for each in (*matmul.lefts, *matmul.rights))
    operand_bytes = rows * matmul.k * matmul.dtype.itemsize
    terms = matmul.batch * matmul.m * matmul.n * matmul.k * matmul.products
    found = {
        # Waves
        "jobs_per_sm": jobs / card.processors,
        "waves": cdiv(turns, resident),
        "sm_fill": jobs / (turns * card.processors),
        "wave_fill": turns / (cdiv(turns, resident) * resident),
        "tile_fill": terms / (jobs * sums * steps * tiling.block_k),
        "steps": steps,
        "steps_per_sm": turns * steps,
        # Occupancy
        "resident_programs": resident,
        "resident_warps": resident * tiling.warps,
        "sums_per_thread": sums / threads,
        "bytes_in_flight": min(jobs, resident * card.processors) * min(tiling.stages, steps) * stage_bytes,
        "steps_per_stage": steps / tiling.stages,
        # Traffic
        "stage_bytes": stage_bytes,
        "l2_bytes_per_sm": turns * steps * stage_bytes,
        "loads_per_byte": jobs * steps * stage_bytes / operand_bytes,
        "terms_per_loaded_byte": sums * tiling.block_k / stage_bytes,
        "partial_share": (tiling.splits > 1) * 4 * jobs * sums / operand_bytes,
        "sums_per_sm": turns * sums,
        # The product, whatever its tiling
        "operands_over_l2": operand_bytes / card.cache_bytes,
        "terms_per_byte": terms / operand_bytes,
        "element_bytes": matmul.dtype.itemsize,
        "planes": matmul.planes,
        "products": matmul.products,
        "epilogue_lines": len(matmul.lines),
        # The settings
        "persistent": tiling.form == "persistent",
        **{name: getattr(tiling, name) for name in ("block_m", "block_n", "block_k", "stages", "splits")},
        **{name: getattr(tiling, name) for name in ("swap", "stream", "pingpong", "in_thirds")},
    }
    return {name: float(value) for name, value in found.items()}
