// out[rows, columns] = left[rows, depth] right[depth, columns], in the order of reference.py, where the depth is at most
// RUN * CHAINS: a weight's gradient over a few rows. A thread runs all chains of ROWS x RUN outputs, since a warp's
// lanes would find no chain to run. The chains that it leaves out hold +0, which changes no sum but -0.

constexpr int RUN = 8, THREADS = 128;

template <class Element> struct __align__(16) Run {
    Element each[RUN];
};

struct Sums {
    float each[ROWS][RUN] = {};
};

// Of the chains FIRST, FIRST + APART and so on. `chain` gives one of them.
template <int FIRST, int APART, class Chain> inline Sums tree(Chain chain) {
    if constexpr (APART == CHAINS) return chain(FIRST);
    else {
        Sums sums = tree<FIRST, 2 * APART>(chain);
        const Sums others = tree<FIRST + APART, 2 * APART>(chain);
        EACH(row, ROWS) EACH(i, RUN) sums.each[row][i] = __fadd_rn(sums.each[row][i], others.each[row][i]);
        return sums;
    }
}

// `right` and `out` are contiguous, and their rows are whole runs.
extern "C" __global__ void __launch_bounds__(THREADS) ieee_short(
    const Left* __restrict__ left, const Run<Right>* __restrict__ right, Run<Out>* __restrict__ out,
    int64 rows, int64 runs, int64 depth, int64 row_stride, int64 depth_stride
) {
    const uint32 across = (runs + THREADS - 1) / THREADS;
    const int64 top = int64(blockIdx.x / across) * ROWS, run = int64(blockIdx.x % across) * THREADS + threadIdx.x;

    __shared__ __align__(16) float factors[RUN * CHAINS][ROWS];
    for (int i = threadIdx.x; i < depth * ROWS; i += THREADS)
        factors[i / ROWS][i % ROWS] = left[min(top + i % ROWS, rows - 1) * row_stride + i / ROWS * depth_stride];
    __syncthreads();
    if (run >= runs) return;

    const Sums sums = tree<0, 1>([&](int chain) {
        Sums own;
        _Pragma("unroll 4")
        for (int k = RUN * chain; k < min(int(depth), RUN * chain + RUN); ++k) {
            const Run<Right> line = right[k * runs + run];
            EACH(i, RUN) EACH(row, ROWS) own.each[row][i] = fmaf(factors[k][row], line.each[i], own.each[row][i]);
        }
        return own;
    });
    EACH(row, ROWS) if (top + row < rows) {
        float v[RUN];
        EACH(i, RUN) v[i] = sums.each[row][i] == sums.each[row][i] ? __fadd_rn(sums.each[row][i], 0.f) : __uint_as_float(0x7fffffffu);
        out[(top + row) * runs + run] = {{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]}};
    }
}
