// Checks a matrix, and lists its rows by the length of their rows in the product.
constexpr int THREADS = 256;

struct Tallies { uint64 is_untidy, listed[BINS]; };

// Each thread brings a row. It goes to the first bin whose `longest` suffices or else to the last, and to none if it is
// empty. A block's rows stay together in `lists` [BINS, rows], so that they go on sharing rows of b.
inline void enlist(int64 row, int64 length, const int64 (&longest)[BINS - 1], int* lists, int64 rows, Tallies* tallies) {
    __shared__ uint32 listed[BINS], first[BINS];
    if (threadIdx.x < BINS) listed[threadIdx.x] = 0;
    __syncthreads();
    int bin = 0;
    EACH(n, BINS - 1) bin += length > longest[n];
    const uint32 turn = length ? atomicAdd(listed + bin, 1u) : 0;
    __syncthreads();
    if (threadIdx.x < BINS && listed[threadIdx.x])
        first[threadIdx.x] = atomicAdd(tallies->listed + threadIdx.x, uint64(listed[threadIdx.x]));
    __syncthreads();
    if (length) lists[bin * rows + first[bin] + turn] = row;
}

// Sets `is_untidy` unless the indices are CSR with ascending columns in range, and reads nothing out of range. With
// `b_starts` it also lists the rows by their numbers of products, and zeroes `lengths` [rows + 1]. TEAM lanes share a row.
extern "C" __global__ void __launch_bounds__(THREADS) survey_rows(
    const Index* __restrict__ starts, const Index* __restrict__ columns, int64 rows, int64 width, int64 entries,
    Tallies* tallies, const Index* __restrict__ b_starts, int64 b_width, int64* lengths, int* lists,
    int64 longest_0, int64 longest_1, int64 longest_2, int64 longest_3
) {
    constexpr int WIDTH = TEAM < 32 ? TEAM : 32;
    const int64 row = thread_in_grid() / WIDTH;
    const int lane = threadIdx.x % WIDTH;
    uint64 products = 0;
    if (row < rows) {
        const int64 first = starts[row], end = starts[row + 1];
        bool is_tidy = 0 <= first && first <= end && end <= entries && (row || !first) && (row + 1 < rows || end == entries);
        if (is_tidy) _Pragma("unroll 4") for (uint32 i = first + lane; i < end; i += WIDTH) {
            const Index column = columns[i], before = columns[i - (i > first)];
            const bool is_inside = 0 <= column && column < width;
            is_tidy &= is_inside && (i == first || before < column);
            if (b_starts && is_inside) products += uint32(b_starts[column + 1]) - uint32(b_starts[column]);
        }
        if (!is_tidy) tallies->is_untidy = 1;
    }
    if (!b_starts) return;
    EACH(bit, 5) if (1 << bit < WIDTH) products += __shfl_xor_sync(ALL_LANES, products, 1 << bit);
    if (thread_in_grid() <= rows) lengths[thread_in_grid()] = 0;
    const int64 bound = lane ? 0 : min(products, uint64(b_width));
    enlist(row, bound, {longest_0, longest_1, longest_2, longest_3}, lists, rows, tallies);
}

// Lists the rows by their counted lengths.
extern "C" __global__ void __launch_bounds__(THREADS) list_rows(
    const int64* __restrict__ lengths, int64 rows, Tallies* tallies, int* lists,
    int64 longest_0, int64 longest_1, int64 longest_2, int64 longest_3
) {
    const int64 row = thread_in_grid();
    enlist(row, row < rows ? lengths[row + 1] : 0, {longest_0, longest_1, longest_2, longest_3}, lists, rows, tallies);
}
