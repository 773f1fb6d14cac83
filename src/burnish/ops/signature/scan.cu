// A block takes one tile along one window of one path, and its threads take consecutive runs of steps.
//
// By Chen's identity, what a run adds to a word depends only on the run and on the word's shorter prefixes at its start.
// So the levels are found one at a time, shortest first: each thread walks its run, and a prefix sum over the threads
// gives that level at every run's start. Gradients go the other way, longest first. Each walk is written for all levels,
// and the compiler keeps only the one that is used. A longer path takes several rounds.
//
// Constants: WARPS, RUN (which is even), RESIDENT. A tile has all columns.

constexpr int THREADS = WARPS * LANES, ROUND = THREADS * RUN, AREA = ROWS * COLUMNS;
constexpr int RUN_VALUES = RUN * CHANNELS, RUN_PITCH = RUN_VALUES + 1;  // an odd stride meets every bank

// Shared memory holds a round's points, or its steps' gradients, with a gap after each run.
inline uint32 staged_place(uint32 value) { return value + value / RUN_VALUES; }

inline void sync_block() { if (WARPS == 1) __syncwarp(); else __syncthreads(); }

// Each of `own` is this thread's term. `before` gets `carried` plus the terms of the threads ahead, which for a SIGN of
// -1 are those further along the path. `carried` gets all terms added.
template <int SIGN, int COUNT> void prefix_sums(const Real* own, Real* before, Real* carried) {
    __shared__ __align__(16) Real totals[COUNT][WARPS];
    const int rank = SIGN > 0 ? threadIdx.x : THREADS - 1 - threadIdx.x, lane = rank % LANES, warp = rank / LANES;
    const auto ahead = [](Real x, int by) {
        return SIGN > 0 ? __shfl_up_sync(ALL_LANES, x, by) : __shfl_down_sync(ALL_LANES, x, by);
    };
    Real sums[COUNT];
    EACH(k, COUNT) sums[k] = own[k];
    EACH(bit, 5) EACH(k, COUNT) {
        const Real passed = ahead(sums[k], 1 << bit);
        if (lane >= 1 << bit) sums[k] += passed;
    }
    sync_block();
    if (lane == LANES - 1) EACH(k, COUNT) totals[k][warp] = sums[k];
    sync_block();
    EACH(k, COUNT) {
        const Real passed = ahead(sums[k], 1);
        Real earlier = 0, all = 0;
        EACH(w, WARPS) earlier = w == warp ? all : earlier, all += totals[k][w];
        before[k] = carried[k] + (lane ? earlier + passed : earlier), carried[k] += all;
    }
}

// This thread's steps in one round. Those past the end are zero.
struct Run {
    Move moves[RUN];

    // The loads are whole lines, and all are in flight at once.
    void load(const Real* path, const Stretch& stretch, int64 first, const Tile& tile) {
        const int steps = min(stretch.steps - first, int64(ROUND)), count = (steps + 1) * CHANNELS;
        const Real* const from = path + stretch.first_value + first * CHANNELS + threadIdx.x;
        Real *const staged = dynamic_shared<Real>(), values[RUN_VALUES + 1];
        EACH(k, RUN_VALUES + 1) values[k] = int(threadIdx.x) < count - k * THREADS ? from[k * THREADS] : 0;
        sync_block();
        EACH(k, RUN_VALUES + 1) if (k < RUN_VALUES || threadIdx.x < CHANNELS) {
            constexpr bool IS_EVEN = THREADS % RUN_VALUES == 0;  // and then the offsets are constants
            const uint32 at = k * THREADS;
            staged[IS_EVEN ? staged_place(at) + staged_place(threadIdx.x) : staged_place(at + threadIdx.x)] = values[k];
        }
        sync_block();
        const Real* const mine = staged + threadIdx.x * RUN_PITCH;
        EACH(i, RUN) {
            const Move start = Move::read(mine + i * CHANNELS, tile);
            const Move end = Move::read(mine + staged_place((i + 1) * CHANNELS), tile);
            const auto change = [&](Real to, Real from) { return int(threadIdx.x) * RUN < steps - i ? to - from : 0; };
            EACH(j, STEM) moves[i].stem[j + 1] = change(end.stem[j + 1], start.stem[j + 1]);
            EACH(r, ROWS) moves[i].rows[r] = change(end.rows[r], start.rows[r]);
            EACH(c, COLUMNS) moves[i].columns[c] = change(end.columns[c], start.columns[c]);
        }
    }

    template <int SIGN> Prefixes walked(Prefixes prefixes) const {
        EACH(i, RUN) prefixes.advance<SIGN>(moves[SIGN > 0 ? i : RUN - 1 - i]);
        return prefixes;
    }

    // The prefixes at this run's start, from `carried` at the round's start, which moves on to its end.
    // With a SIGN of -1, starts and ends change places.
    template <int SIGN> Prefixes entering(Prefixes& carried) const {
        Prefixes known = {};
        EACH(j, STEM) prefix_sums<SIGN, 1>(walked<SIGN>(known).stem + j + 1, known.stem + j + 1, carried.stem + j + 1);
        prefix_sums<SIGN, ROWS>(walked<SIGN>(known).rows, known.rows, carried.rows);
        return known;
    }

    // The prefixes' gradients at this run's end, from `carried` at the round's end. They do not depend on the prefixes.
    Prefixes gradients(const Real (&longest_grads)[ROWS][COLUMNS], Prefixes& carried) const {
        const auto walked_back = [&](Prefixes grads) {
            Prefixes unused = {};
            EACH(i, RUN) step_back(moves[RUN - 1 - i], longest_grads, unused, grads);
            return grads;
        };
        Prefixes known = {};
        prefix_sums<-1, ROWS>(walked_back(known).rows, known.rows, carried.rows);
        EACH(back, STEM) {
            const int j = STEM - back;
            prefix_sums<-1, 1>(walked_back(known).stem + j, known.stem + j, carried.stem + j);
        }
        return known;
    }
};

// Sums over a warp, after which values[k] is the total of what was values[32 k + lane]. At each stage a lane hands half
// of its values to a partner, so this takes about COUNT shuffles and not 5 COUNT.
template <int COUNT, int BIT = 1> void fold_lanes(Real* values) {
    const bool is_upper = threadIdx.x & BIT;
    EACH(k, (COUNT + 1) / 2) {
        const Real lower = values[2 * k], upper = 2 * k + 1 < COUNT ? values[2 * k + 1] : 0;
        values[k] = (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, BIT);
    }
    if constexpr (2 * BIT < LANES) fold_lanes<(COUNT + 1) / 2, 2 * BIT>(values);
}

// path: [batch, points, CHANNELS]; windows: [window_count, 2]; out: [batch, window_count, width]
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) signature_scan_forward(
    const Real* __restrict__ path, const int64* words, const int64* windows, const int64* lengths, Real* out,
    int64 points, int64 window_count, int64 tiles, int64 width, int64 first_part, int64 parts
) {
    const Stretch stretch(windows, lengths, points, window_count, tiles, 1, first_part, parts);
    const Tile tile(stretch.first_tile, tiles, words);
    Prefixes carried = {};
    Real longest[ROWS][COLUMNS] = {};
#pragma unroll 1
    for (int64 first = 0; first < stretch.steps; first += ROUND) {
        Run run;
        run.load(path, stretch, first, tile);
        Prefixes prefixes = run.entering<1>(carried);
        EACH(i, RUN) step_on(run.moves[i], longest, prefixes);
    }

    constexpr int FOLDED = (AREA + LANES - 1) / LANES;
    __shared__ Real of_warps[WARPS][FOLDED * LANES];
    Real sums[AREA];
    EACH(at, AREA) sums[at] = longest[at / COLUMNS][at % COLUMNS];
    fold_lanes<AREA>(sums);
    EACH(k, FOLDED) of_warps[threadIdx.x / LANES][k * LANES + threadIdx.x % LANES] = sums[k];
    sync_block();
    out += stretch.output_row * width;
    for (int at = threadIdx.x; at < AREA; at += THREADS) {
        Real total = 0;
        EACH(w, WARPS) total += of_warps[w][at];
        out[level_start(DEPTH) + stretch.first_tile * AREA + at] = total;
    }
    const auto store = [&](int64 place, Real value) { if (!threadIdx.x && place >= 0) out[place] = value; };
    EACH(j, STEM) store(tile.place_of_prefix(j + 1), carried.stem[j + 1]);
    EACH(r, ROWS) store(tile.place_of_row(r), carried.rows[r]);
}

// Goes through the rounds for the prefixes alone, and back again by exp(-increment). The last round is loaded once.
// out_grad: [batch, window_count, width]; path_grad: as path, and zero at the start
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) signature_scan_backward(
    const Real* __restrict__ path, const int64* words, const int64* windows, const int64* lengths,
    const Real* __restrict__ out_grad, Real* path_grad,
    int64 points, int64 window_count, int64 tiles, int64 width, int64 first_part, int64 parts
) {
    const Stretch stretch(windows, lengths, points, window_count, tiles, 1, first_part, parts);
    const Tile tile(stretch.first_tile, tiles, words);
    Real* const staged = dynamic_shared<Real>();
    if (!stretch.steps) return;

    out_grad += stretch.output_row * width;
    const auto load = [&](int64 place) { return place >= 0 ? out_grad[place] : Real(0); };
    Prefixes carried_grads;
    Real longest_grads[ROWS][COLUMNS];
    EACH(j, STEM) carried_grads.stem[j + 1] = load(tile.place_of_prefix(j + 1));
    EACH(r, ROWS) carried_grads.rows[r] = load(tile.place_of_row(r));
    EACH(at, AREA) longest_grads[at / COLUMNS][at % COLUMNS] = out_grad[level_start(DEPTH) + stretch.first_tile * AREA + at];

    Run run;
    Prefixes carried = {}, prefixes;
    int64 first = 0;
#pragma unroll 1
    for (;; first += ROUND) {
        Prefixes after = carried;
        run.load(path, stretch, first, tile);
        prefixes = run.entering<1>(after);
        if (first + ROUND >= stretch.steps) break;
        carried = after;
    }
    prefixes = run.walked<1>(prefixes);

#pragma unroll 1
    while (true) {
        Prefixes grads = run.gradients(longest_grads, carried_grads);
        EACH(back, RUN) {
            const int i = RUN - 1 - back;
            share<1>(staged + threadIdx.x * RUN_PITCH + i * CHANNELS, step_back(run.moves[i], longest_grads, prefixes, grads), tile);
        }
        sync_block();
        // A point ends one step and starts the next. Those two nearly cancel, so they meet before the atomic rounds.
        const int count = min(stretch.steps - first, int64(ROUND)) * CHANNELS;
        Real* const to = path_grad + stretch.first_value + first * CHANNELS;
#pragma unroll 4
        for (int at = threadIdx.x; at < count + CHANNELS; at += THREADS) {
            const Real ended = at >= CHANNELS ? staged[staged_place(at - CHANNELS)] : 0;
            atomicAdd(to + at, ended - (at < count ? staged[staged_place(at)] : 0));
        }
        if (!first) return;
        run.load(path, stretch, first -= ROUND, tile);
        prefixes = run.entering<-1>(carried);
    }
}
