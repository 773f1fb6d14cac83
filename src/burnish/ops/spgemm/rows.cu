// A team of TEAM threads, which is part of a warp or a whole block, makes one row of a @ b. Each kernel runs twice: with
// no `out_columns` it writes the row's length to `out_starts[row + 1]`, and with them it fills the row, in order.
constexpr int EMPTY = -1, WIDTH = TEAM < 32 ? TEAM : 32;

struct Csr { const Index* __restrict__ starts; const Index* __restrict__ columns; const Sum* __restrict__ values; };

inline void sync_team() { TEAM > 32 ? __syncthreads() : __syncwarp(); }

// Calls visit(column, product) for each product of a row, if it `exists`. The product is 0 unless `multiplies`.
//
// Each lane looks up one row of b, and the entries of all those are dealt to the whole team. So three loads wait on
// each other once for WIDTH rows, and a long row among short ones idles nobody. The warps of a block look up the same.
template <class Visit> inline void each_product(Csr a, Csr b, int row, bool exists, bool multiplies, Visit visit) {
    constexpr int AHEAD = 2;
    const uint32 a_end = exists ? a.starts[row + 1] : 0;
    for (uint32 i = uint32(a.starts[row]) + threadIdx.x % WIDTH; __any_sync(ALL_LANES, i < a_end); i += WIDTH) {
        uint32 b_first = 0, b_end = 0;
        Sum factor = 0;
        if (i < a_end) {
            const int inner = a.columns[i];
            b_first = b.starts[inner], b_end = b.starts[inner + 1];
            if (multiplies) factor = a.values[i];
        }
        const Runs<WIDTH> runs(b_first, b_end - b_first);
        for (uint32 next = threadIdx.x % TEAM; __any_sync(ALL_LANES, next < runs.total); next += AHEAD * TEAM) {
            int column[AHEAD];
            Sum left[AHEAD], right[AHEAD];
            EACH(k, AHEAD) {
                const uint32 nth = next + k * TEAM, owner = runs.owner(nth), j = runs.place(nth, owner);
                column[k] = nth < runs.total ? int(b.columns[j]) : EMPTY;
                right[k] = multiplies && nth < runs.total ? b.values[j] : Sum(0);
                left[k] = multiplies ? runs.of(owner, factor) : Sum(0);
            }
            EACH(k, AHEAD) {
                if (column[k] != EMPTY) visit(column[k], left[k] * right[k]);
                __syncwarp();
            }
        }
    }
}

// The high bits of a product with 2^32 / phi, since a grid's columns often differ by powers of two.
inline int home_slot(uint32 column, int bits) { return column * 0x9e3779b9u >> (32 - bits); }

// For short rows: a hash table in shared memory for each team, whose 2^bits slots are at least twice the row's length.
extern "C" __global__ void __launch_bounds__(THREADS) hash_rows(
    const Index* a_starts, const Index* a_columns, const Sum* a_values, const Index* b_starts, const Index* b_columns,
    const Sum* b_values, int64* out_starts, int64* out_columns, Sum* out_values, const int* lists, int64 first,
    int64 count, int64 bits
) {
    constexpr int TEAMS = THREADS / TEAM;
    __shared__ int lengths[TEAMS];
    const Csr a{a_starts, a_columns, a_values}, b{b_starts, b_columns, b_values};
    const int team = threadIdx.x / TEAM, lane = threadIdx.x % TEAM, slots = 1 << bits, last = slots - 1;
    const bool exists = int64(blockIdx.x) * TEAMS + team < count;
    const int row = lists[first + (exists ? int64(blockIdx.x) * TEAMS + team : 0)];
    int* keys = dynamic_shared<int>() + team * slots;
    for (int four = lane; four < slots / 4; four += TEAM) ((int4*)keys)[four] = {EMPTY, EMPTY, EMPTY, EMPTY};
    if (lane == 0) lengths[team] = 0;

    // Leaves the column's slot in `slot`, and tells whether it is new.
    const auto claim = [&](int column, int& slot) {
        int held;
        slot = home_slot(column, bits);
        while ((held = atomicCAS(keys + slot, EMPTY, column)) != EMPTY && held != column) slot = (slot + 1) & last;
        return held == EMPTY;
    };

    if (!out_columns) {
        int claimed = 0, slot;
        sync_team();
        each_product(a, b, row, exists, false, [&](int column, Sum) { claimed += claim(column, slot); });
        claimed = running_sum<WIDTH>(claimed);
        if (lane % WIDTH == WIDTH - 1) atomicAdd(lengths + team, claimed);
        sync_team();
        if (exists && lane == 0) out_starts[row + 1] = lengths[team];
        return;
    }

    int *found = keys + TEAMS * slots, *sorted = found + slots / 2;
    Sum* sums = (Sum*)(dynamic_shared<int>() + 2 * TEAMS * slots) + team * slots;
    const int64 start = out_starts[row];
    for (int four = lane; four < slots / 8; four += TEAM) ((int4*)found)[four] = {EMPTY, EMPTY, EMPTY, EMPTY};
    for (int slot = lane; slot < slots; slot += TEAM) sums[slot] = 0;
    sync_team();
    each_product(a, b, row, exists, true, [&](int column, Sum product) {
        int slot;
        if (claim(column, slot)) found[atomicAdd(lengths + team, 1)] = column;
        atomicAdd(sums + slot, product);
    });
    sync_team();

    // A column's rank is the number of lesser ones. Without its sign, EMPTY is less than none.
    const int length = lengths[team];
    for (int nth = lane; nth < length; nth += TEAM) {
        const uint32 column = found[nth];
        int rank = 0;
        _Pragma("unroll 2") for (int four = 0; 4 * four < length; ++four) {
            const uint4 others = ((const uint4*)found)[four];
            rank += (others.x < column) + (others.y < column) + (others.z < column) + (others.w < column);
        }
        sorted[rank] = column;
    }
    sync_team();
    for (int rank = lane; rank < length; rank += TEAM) {
        const int column = sorted[rank];
        int slot = home_slot(column, bits);
        while (keys[slot] != column) slot = (slot + 1) & last;
        out_columns[start + rank] = column, out_values[start + rank] = sums[slot];
    }
}

// For long rows, with a block as the team: a bit for each column of a window. Counting the bits before a column gives its
// place, so nothing is sorted and no length is too great. A thread owns `owned` words in a row. `out_values` must start
// as zeros.
extern "C" __global__ void __launch_bounds__(THREADS) bitmap_rows(
    const Index* a_starts, const Index* a_columns, const Sum* a_values, const Index* b_starts, const Index* b_columns,
    const Sum* b_values, int64* out_starts, int64* out_columns, Sum* out_values, const int* lists, int64 listed_from,
    int64 owned, int64 columns
) {
    const Csr a{a_starts, a_columns, a_values}, b{b_starts, b_columns, b_values};
    const int row = lists[listed_from + blockIdx.x], mine = threadIdx.x * owned, words = THREADS * owned;
    const uint32 window = 32 * words;
    uint32* marks = dynamic_shared<uint32>();
    uint32* ranks = marks + words;  // of each word's first column, while filling
    int64 done = out_columns ? out_starts[row] : 0;

    for (int first = 0; first < columns; first += window) {
        for (int word = mine; word < mine + owned; ++word) marks[word] = 0;
        __syncthreads();
        each_product(a, b, row, true, false, [&](int column, Sum) {
            if (const uint32 at = column - first; at < window) atomicOr(marks + at / 32, 1u << at % 32);
        });
        __syncthreads();
        uint32 count = 0, total;
        for (int word = mine; word < mine + owned; ++word) count += __popc(marks[word]);
        uint32 rank = sum_before(count, total);
        if (out_columns && total) {
            for (int word = mine; word < mine + owned; ++word) ranks[word] = rank, rank += __popc(marks[word]);
            __syncthreads();
            // Neighbouring lanes have ascending columns of one row of b, so they write to nearby places.
            each_product(a, b, row, true, true, [&](int column, Sum product) {
                if (const uint32 at = column - first; at < window) {
                    const int64 place = done + ranks[at / 32] + __popc(marks[at / 32] & ((1u << at % 32) - 1));
                    out_columns[place] = column, atomicAdd(out_values + place, product);
                }
            });
            __syncthreads();
        }
        done += total;
    }
    if (!out_columns && threadIdx.x == 0) out_starts[row + 1] = done;
}
