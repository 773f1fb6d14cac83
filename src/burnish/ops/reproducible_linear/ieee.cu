// out[rows, columns] = x[rows, depth] weight[columns, depth]' + bias, in the order of reference.py: a lane is a chain.
// A warp keeps WARP_ROWS x WARP_COLUMNS sums in each lane, and a block has DOWN x ACROSS warps. None of that touches
// the order. The operands' rows start on 16 bytes, and depth is a multiple of RUN.

// Instructions: copies to shared memory that run in the background.
inline void fetch_or_zero(void* target, const void* source, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(uint32(__cvta_generic_to_shared(target))), "l"(source), "r"(exists ? 16 : 0) : "memory");
}
inline void commit_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> inline void await_fetches() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
// End of the instructions.

constexpr int RUN = 8, STEP = 32 * RUN, WARPS = DOWN * ACROSS, SUMS = WARP_ROWS * WARP_COLUMNS;
constexpr int ROWS = DOWN * WARP_ROWS, COLUMNS = ACROSS * WARP_COLUMNS;

inline void unpack(float, uint32 word, float* values) { values[0] = __uint_as_float(word); }
inline void unpack(BFloat, uint32 word, float* values) {
    values[0] = __uint_as_float(word << 16), values[1] = __uint_as_float(word & 0xffff0000u);
}
inline void unpack(Half half, uint32 word, float* values) {
    EACH(i, 2) half.bits = word >> 16 * i, values[i] = half;
}

// One step of an operand's LINES rows, in shared memory. A lane's run is one or two pieces of 16 bytes. A line of
// 128 bytes stays together, since a copy that scatters it takes a pass for each part. With two pieces a run, every
// other such line has them swapped, so reading them meets no bank twice.
template <class Element, int LINES> struct Slab {
    static constexpr int PIECE = 16 / sizeof(Element), PIECES = RUN / PIECE;
    uint4 pieces[LINES][32 * PIECES];

    static int place(int piece) { return piece ^ piece / 8 % PIECES; }

    // `from` is the step's first element. Of the `lines` and `depth` that are left from there, the slab takes its fill.
    void fetch(const Element* from, int64 stride, int lines, int depth) {
        EACH(turn, (LINES + WARPS - 1) / WARPS) EACH(half, PIECES) {
            const int line = turn * WARPS + threadIdx.x / 32, piece = half * 32 + threadIdx.x % 32;
            if (LINES % WARPS == 0 || line < LINES)
                fetch_or_zero(&pieces[line][place(piece)], from + line * stride + piece * PIECE,
                              line < lines && piece * PIECE < depth);
        }
    }

    void read(int line, float (&run)[RUN]) const {
        EACH(half, PIECES) {
            const uint4 piece = pieces[line][place(threadIdx.x % 32 * PIECES + half)];
            const uint32 words[] = {piece.x, piece.y, piece.z, piece.w};
            EACH(i, 4) unpack(Element(0.f), words[i], run + half * PIECE + i * PIECE / 4);
        }
    }
};

struct Stage {
    Slab<X, ROWS> x;
    Slab<Weight, COLUMNS> weight;
};

// Adds the lanes 16 apart, then 8, 4, 2 and 1. Of each pair, one lane goes on with the first half of the COUNT sums
// and the other with the second, so the tree takes about one shuffle for each sum and not five.
template <int COUNT, int APART> inline void add_lanes(float* sums) {
    constexpr int HALF = COUNT / 2, KEPT = HALF ? HALF : 1;
    const bool is_upper = threadIdx.x & APART;
    EACH(i, KEPT) {
        const float first = sums[i], second = sums[i + HALF];
        sums[i] = __fadd_rn(is_upper ? second : first, __shfl_xor_sync(ALL_LANES, is_upper ? first : second, APART));
    }
    if constexpr (APART > 1) add_lanes<KEPT, APART / 2>(sums);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) ieee_linear(
    const X* x, const Weight* weight, const Bias* bias, Out* out,
    int64 rows, int64 columns, int64 depth, int64 x_stride, int64 weight_stride
) {
    // Blocks that run together share their weights, which so leave device memory once.
    const uint32 blocks_down = (rows + ROWS - 1) / ROWS;
    const int64 top = int64(blockIdx.x % blocks_down) * ROWS, left = int64(blockIdx.x / blocks_down) * COLUMNS;
    const int height = min(rows - top, int64(ROWS)), width = min(columns - left, int64(COLUMNS));
    const int warp = threadIdx.x / 32;
    const int first_row = warp / ACROSS * WARP_ROWS, first_column = warp % ACROSS * WARP_COLUMNS;
    x += top * x_stride, weight += left * weight_stride;

    Stage* const stages = dynamic_shared<Stage>();
    int64 unfetched = depth;
    const auto fetch_into = [&](Stage& stage) {
        if (unfetched > 0) {
            const int reach = min(unfetched, int64(STEP));
            stage.weight.fetch(weight, weight_stride, width, reach);
            stage.x.fetch(x, x_stride, height, reach);
        }
        commit_fetches();
        x += STEP, weight += STEP, unfetched -= STEP;
    };
    EACH(stage, STAGES - 1) fetch_into(stages[stage]);

    float sums[SUMS] = {};
    int current = 0, spent = STAGES - 1;
#pragma unroll 1
    for (int steps = (depth + STEP - 1) / STEP; steps > 0; --steps) {
        await_fetches<STAGES - 2>();
        __syncthreads();  // every thread's share of this stage has come, and none still reads the last
        fetch_into(stages[spent]);
        float weights[WARP_COLUMNS][RUN], run[RUN];
        EACH(column, WARP_COLUMNS) stages[current].weight.read(first_column + column, weights[column]);
        EACH(row, WARP_ROWS) {
            stages[current].x.read(first_row + row, run);
            float* const own = sums + row * WARP_COLUMNS;
            EACH(k, RUN) EACH(column, WARP_COLUMNS) own[column] = fmaf(run[k], weights[column][k], own[column]);
        }
        spent = current, current = current + 1 < STAGES ? current + 1 : 0;
    }

    add_lanes<SUMS, 16>(sums);
    const int lane = threadIdx.x % 32;
    if (lane * SUMS % 32) return;  // with under 32 sums, several lanes hold each
    EACH(i, (SUMS + 31) / 32) {
        const int index = lane * SUMS / 32 + i;
        const int row = first_row + index / WARP_COLUMNS, column = first_column + index % WARP_COLUMNS;
        if (row >= height || column >= width) continue;
        const float sum = __fadd_rn(__fadd_rn(sums[i], 0.f), bias ? float(bias[left + column]) : 0.f);
        out[(top + row) * columns + left + column] = Out(sum == sum ? sum : __uint_as_float(0x7fffffffu));
    }
}
