// A block is one warp, which takes 32 tiles along one window of one path. No warp waits for another.
//
// Constants: PITCH, STAGED, SUMMED.

constexpr int WARPS = 8;  // that must fit a processor. So few allow a thread 255 registers, and ptxas then spills none

// Fills staged [STAGED, PITCH] with the increments from step `first` on, and gives their number. The loads are
// independent, so a warp waits for memory about once in STAGED steps.
inline int stage(Real* staged, const Real* path, const Stretch& stretch, int64 first) {
    const int steps = min(stretch.steps - first, int64(STAGED));
    const Real* from = path + stretch.first_value + first * CHANNELS;
    __syncwarp();
#pragma unroll 8
    for (int at = threadIdx.x; at < steps * PITCH; at += LANES) {
        const int letter = at % PITCH, value = at / PITCH * CHANNELS + letter;
        staged[at] = letter < CHANNELS ? from[value + CHANNELS] - from[value] : 0;
    }
    __syncwarp();
    return steps;
}

// path: [batch, points, CHANNELS]; words: [tiles, DEPTH]; windows: [window_count, 2]; out: [batch, window_count, width]
extern "C" __global__ void __launch_bounds__(LANES, WARPS) signature_forward(
    const Real* __restrict__ path, const int64* words, const int64* windows, const int64* lengths, Real* out,
    int64 points, int64 window_count, int64 tiles, int64 width, int64 first_part, int64 parts
) {
    const Stretch stretch(windows, lengths, points, window_count, tiles, LANES, first_part, parts);
    const Tile tile(stretch.first_tile + threadIdx.x, tiles, words);
    Real* const staged = dynamic_shared<Real>();

    Prefixes prefixes = Prefixes::at_start(tile);
    Real longest[ROWS][COLUMNS];
    EACH(r, ROWS) EACH(c, COLUMNS) longest[r][c] = CHOSEN && tile.column == BLANK;
    for (int64 first = 0; first < stretch.steps; first += STAGED) {
        const int steps = stage(staged, path, stretch, first);
#pragma unroll 2
        for (int step = 0; step < steps; ++step) step_on(Move::read(staged + step * PITCH, tile), longest, prefixes);
    }

    out += stretch.output_row * width;
    const auto store = [&](int64 place, Real value) { if (place >= 0) out[place] = value; };
    EACH(j, STEM) store(tile.place_of_prefix(j + 1), prefixes.stem[j + 1]);
    EACH(r, ROWS) store(tile.place_of_row(r), prefixes.rows[r]);
    if (ALL_COLUMNS) {
        // The warp's tiles lie end to end, so a pass through shared memory makes the stores whole lines.
        constexpr int AREA = ROWS * COLUMNS, ODD_AREA = AREA | 1;  // an odd stride meets every bank
        __syncwarp();
        EACH(r, ROWS) EACH(c, COLUMNS) staged[threadIdx.x * ODD_AREA + r * COLUMNS + c] = longest[r][c];
        __syncwarp();
        const int count = min(tiles - stretch.first_tile, int64(LANES)) * AREA;
        out += level_start(DEPTH) + stretch.first_tile * AREA;
        for (int at = threadIdx.x; at < count; at += LANES) out[at] = staged[at / AREA * ODD_AREA + at % AREA];
    } else {
        EACH(r, ROWS) EACH(c, COLUMNS) store(tile.place_of_word(r, c), longest[r][c]);
    }
}

// A lane puts its gradients of one step in its own column of shares [SUMMED, PITCH, SHARE_PITCH], with no atomics and no
// bank conflicts. Later a lane sums a row, for which the odd pitch again avoids conflicts.
constexpr int SHARE_PITCH = LANES + 1;

// The sums take the place of the increments that they are the gradients of.
inline void sum_shares(const Real* shares, int steps, Real* staged) {
    __syncwarp();
    for (int at = threadIdx.x; at < steps * CHANNELS; at += LANES) {
        const int row = at / CHANNELS * PITCH + at % CHANNELS;
        Real sums[4] = {};  // four chains hide the latency of an addition
        EACH(lane, LANES) sums[lane % 4] += shares[row * SHARE_PITCH + lane];
        staged[row] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    __syncwarp();
}

// Walks to the end for the prefixes alone, and back again by exp(-increment). It reads nothing that the forward wrote.
// out_grad: [batch, window_count, width]; path_grad: as path, and zero at the start
extern "C" __global__ void __launch_bounds__(LANES, WARPS) signature_backward(
    const Real* __restrict__ path, const int64* words, const int64* windows, const int64* lengths,
    const Real* __restrict__ out_grad, Real* path_grad,
    int64 points, int64 window_count, int64 tiles, int64 width, int64 first_part, int64 parts
) {
    const Stretch stretch(windows, lengths, points, window_count, tiles, LANES, first_part, parts);
    const Tile tile(stretch.first_tile + threadIdx.x, tiles, words);
    Real *const staged = dynamic_shared<Real>(), *const shares = staged + STAGED * PITCH;
    if (!stretch.steps) return;

    Prefixes prefixes = Prefixes::at_start(tile);
    for (int64 first = 0; first < stretch.steps; first += STAGED) {
        const int steps = stage(staged, path, stretch, first);
#pragma unroll 2
        for (int step = 0; step < steps; ++step) prefixes.advance<1>(Move::read(staged + step * PITCH, tile));
    }

    out_grad += stretch.output_row * width;
    const auto load = [&](int64 place) { return place >= 0 ? out_grad[place] : Real(0); };
    Prefixes grads;
    Real longest_grads[ROWS][COLUMNS];  // the same at every step, since no word extends the longest
    EACH(j, STEM) grads.stem[j + 1] = load(tile.place_of_prefix(j + 1));
    EACH(r, ROWS) grads.rows[r] = load(tile.place_of_row(r));
    EACH(r, ROWS) EACH(c, COLUMNS) longest_grads[r][c] = load(tile.place_of_word(r, c));

    for (int64 first = (stretch.steps - 1) / STAGED * STAGED; first >= 0; first -= STAGED) {
        const int steps = stage(staged, path, stretch, first);
        for (int end = steps; end > 0; end -= SUMMED) {
            const int start = max(0, end - SUMMED);
#pragma unroll 1
            for (int step = end - 1; step >= start; --step) {
                const Move moved = step_back(Move::read(staged + step * PITCH, tile), longest_grads, prefixes, grads);
                share<SHARE_PITCH>(shares + (step - start) * PITCH * SHARE_PITCH + threadIdx.x, moved, tile);
            }
            sum_shares(shares, end - start, staged + start * PITCH);
        }
        // A point ends one step and starts the next. Those two nearly cancel, so they meet before the atomic rounds.
        Real* const to = path_grad + stretch.first_value + first * CHANNELS;
        for (int at = threadIdx.x; at < (steps + 1) * CHANNELS; at += LANES) {
            const int point = at / CHANNELS, row = point * PITCH + at % CHANNELS;
            atomicAdd(to + at, (point ? staged[row - PITCH] : 0) - (point < steps ? staged[row] : 0));
        }
    }
}
