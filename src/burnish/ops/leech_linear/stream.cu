// out [M, N] = x [M, K] times the points, where K is a multiple of 8. A block takes ROWS of x and OUTPUTS. Its warps take
// steps of 192 inputs in turn, each through a ring of its own. x goes through the ring too: a warp's loads return in
// their order, so a plain one would wait for all the points that are under way.
//
// The weight is the tensor core's left operand, so eight rows of x cost the same products as one. A sum may take K in
// any order: so each lane keeps whole points, two of each of its lines, and reads the x that go with them.

constexpr int OUTPUTS = 16 * TILES, LINES = 2 * TILES, STEP_EIGHTS = 24;

struct Stage {
    uint4 points[LINES][32];
    uint4 inputs[ROWS][STEP_EIGHTS + 1];  // padded, so that neighbouring rows are read from different banks
};

// Pair i of a half of the point. Those whose bits can lie in the low byte together share a shift.
inline uint32 decoded(const Point& point, int half, int i) {
    constexpr uint32 LESS_EIGHT = BRAIN ? 0xbe00be00 : 0xa400a400;  // in UNITS. Flipping a code's sign bit adds eight
    const int shift = i < 2 ? 0 : i % 2 ? 8 : 6, place = 2 + 2 * i - shift;
    const uint32 codes = four_bit::mask_and_flip(point.merged[2 * half + i % 2] >> shift, 0x000f000fu << place, 0x00080008u << place);
    return four_bit::multiply_add_pairs<BRAIN>(codes, twice_unit_at(place), LESS_EIGHT);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) leech_stream(
    const Real* x, const uint4* planes, const float* scales, const Real* bias, Real* out, int64 M, int64 N, int64 K
) {
    using four_bit::kept;
    const uint32 groups = ROWS < 8 ? 1 : (M + ROWS - 1) / ROWS;
    const int64 first_row = int64(blockIdx.x % groups) * ROWS, first_output = int64(blockIdx.x / groups) * OUTPUTS;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // which tells the compiler that lanes agree on it
    const int lane = threadIdx.x % 32, line = lane / 4, quarter = lane % 4, rows = min(M - first_row, int64(ROWS));
    const int eights = K / 8, loads = (eights + 5) / 6, steps = (loads + 3) / 4;

    const uint4* const my_x = kept((const uint4*)x + first_row * eights);
    const uint4* weights[LINES];  // lines past the end repeat the last
    EACH(i, LINES) weights[i] = kept(planes + min(first_output + 8 * i + line, N - 1) * loads + quarter);
    const Stage* const ring = dynamic_shared<Stage>() + warp * STAGES;
    const uint32 my_address = four_bit::shared_address(&ring->points[0][lane]);
    const auto copy = [&](int step, int stage) {
        const uint32 to = my_address + stage * sizeof(Stage);
        if (4 * step + quarter < loads) EACH(i, LINES) four_bit::copy_16_bytes(to + 512 * i, weights[i] + 4 * step);
        const int eight = STEP_EIGHTS * step + lane;  // stale points meet zeros of x
        EACH(row, ROWS) if (step < steps && lane < STEP_EIGHTS && (row == 0 || row < rows))
            four_bit::copy_16_bytes_or_zeros(
                to + sizeof ring->points + row * sizeof ring->inputs[0], my_x + uint32(row * eights + min(eight, eights - 1)), eight < eights);
        four_bit::commit_copies();
    };
    EACH(stage, STAGES - 1) copy(warp + stage * WARPS, stage);

    static_assert(32 * WARPS % OUTPUTS == 0, "a thread finishes one output");
    const int64 output = first_output + threadIdx.x % OUTPUTS;
    const float scale = scales[min(output, N - 1)];
    const Real addend = bias ? bias[min(output, N - 1)] : Real(0.f);

    const Golay golay;
    float sums[TILES][2][4] = {};  // apart for each of a load's points, which halves the chain of products
    _Pragma("unroll 1")
    for (int step = warp, current = 0, spare = STAGES - 1; step < steps; step += WARPS) {
        four_bit::await_copies<STAGES - 2>();
        __syncwarp();  // this step has arrived, and no lane still reads the last one
        copy(step + (STAGES - 1) * WARPS, spare);
        uint4 words[LINES];
        EACH(i, LINES) words[i] = ring[current].points[i][lane];
        const uint4* const inputs = ring[current].inputs[line % ROWS] + 6 * quarter;
        EACH(second, 2) EACH(tile, TILES) {
            const auto point = [&](uint4 two) { return Point(second ? two.z : two.x, second ? two.w : two.y, golay); };
            const Point top = point(words[2 * tile]), bottom = point(words[2 * tile + 1]);
            EACH(i, 6) {
                uint32 a[4];
                EACH(j, 4) a[j] = decoded(j % 2 ? bottom : top, i / 3, i % 3 * 2 + j / 2);
                const uint4 b = inputs[3 * second + i / 2];
                four_bit::mma<BRAIN>(sums[tile][second], a, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
            }
        }
        spare = current, current = current + 1 < STAGES ? current + 1 : 0;
    }

    // Each warp leaves its sums in its own ring.
    using Part = float[ROWS][OUTPUTS + 4];  // padded, so that a warp's stores fall in different banks
    const auto part = [](int of_warp) -> Part& { return *(Part*)(dynamic_shared<Stage>() + of_warp * STAGES); };
    __syncwarp();
    EACH(tile, TILES) EACH(i, 4) if (2 * quarter + i % 2 < ROWS)
        part(warp)[2 * quarter + i % 2][16 * tile + i / 2 * 8 + line] = sums[tile][0][i] + sums[tile][1][i];
    __syncthreads();
    for (int row = threadIdx.x / OUTPUTS; row < rows && output < N; row += 32 * WARPS / OUTPUTS) {
        float total = 0;
        EACH(i, WARPS) total += part(i)[row][threadIdx.x % OUTPUTS];
        out[(first_row + row) * N + output] = total * UNITS * scale + addend;
    }
}
