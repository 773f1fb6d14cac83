// out [M, N] = x [M, K] times weights of four bits, for a small M. The time goes into reading the weights.
//
// A block takes TOKENS rows of x, COLUMNS outputs and a share of K, which it walks in steps through a ring of STAGES
// buffers. A warp takes 64 of the columns and a quarter of each step. The weights are the tensor cores' 16 x 16
// operand, so 8 tokens fill a product. They enter it unscaled, and each SPAN of K is scaled as a float32 sum.
//
// A product is the same in any order of columns and of K. So lane 4 g + t takes whatever lies together in memory: of a
// warp's columns those from 8 g to 8 g + 7, and of every 32 inputs those from 8 t to 8 t + 7.
//
// N and K are constants. As arguments they would cost more instructions in addresses than decoding the weights takes.

constexpr int STEP = 256, SLICES = 4, SLICE = STEP / SLICES, SPANS = STEP / SPAN, STEPS = (K + STEP - 1) / STEP;
constexpr int THREADS = 32 * SLICES * COLUMNS / 64, OCTETS = TOKENS / 8;
constexpr int CODE_BYTES = COLUMNS * STEP / 2, STAGE_BYTES = CODE_BYTES + TOKENS * STEP * 2;
constexpr int PITCH = COLUMNS + 8;  // of rows of words in shared memory, so that they start in different banks

inline int by_token(int row) { return (row & 1) << 2; }
using Inputs = Tile<TOKENS, STEP * 2, by_token>;

using Scaling = float[SPANS][PITCH];  // of one step

// A warp's 64 columns over one span, which starts at `k` of its slice. `codes_at` and `inputs_at` are where a lane's
// share of the slice starts in `ring`.
template <class Weights>
inline void multiply_span(
    float (&sums)[OCTETS][4][4], const uint8* ring, int codes_at, int inputs_at, int k,
    const Eight<float> scales, const uint8* table
) {
    uint32 words[SPAN / 32][8], x[SPAN / 32][OCTETS][4];
    EACH(part, SPAN / 32) {
        Weights::read(words[part], ring, codes_at, k + 32 * part);
        EACH(o, OCTETS) Weights::pair_inputs(x[part][o], *(const uint4*)(ring + Inputs::moved(inputs_at, 8 * o, 2 * (k + 32 * part))));
    }
    EACH(tile, 4) {
        float unscaled[OCTETS][4] = {};
        EACH(part, SPAN / 32) EACH(half, 2) {
            uint32 a[4];
            EACH(i, 4) a[i] = Weights::pair(words[part], 2 * tile + i % 2, 2 * half + i / 2, table);
            EACH(o, OCTETS) four_bit::mma<BRAIN>(unscaled[o], a, x[part][o][2 * half], x[part][o][2 * half + 1]);
        }
        EACH(o, OCTETS) EACH(i, 4) sums[o][tile][i] += unscaled[o][i] * scales.each[2 * tile + i / 2];
    }
}

inline void add_to(float4& sum, float4 x) { sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w; }

// `Weights` decodes the format. With more than one split, `workspace` has a tile of floats and a word for each block.
template <class Weights>
inline void skinny_product(const Weights weights, const Real* x, const Real* bias, Real* out, float4* workspace, int64 M, int splits) {
    const uint32 batches = (M + TOKENS - 1) / TOKENS, tiles = gridDim.x / splits, tile = blockIdx.x % tiles, split = blockIdx.x / tiles;
    const int64 first_token = int64(tile % batches) * TOKENS;  // neighbours read the same weights, and find them in L2
    const int first_column = tile / batches * COLUMNS, tokens = min(M - first_token, int64(TOKENS));
    const int first = split * STEPS / splits, end = (split + 1) * STEPS / splits;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int slice = threadIdx.x / 32 % SLICES, column = threadIdx.x / (32 * SLICES) * 64 + 8 * g;
    const int codes_at = Weights::at(column, slice * SLICE + 8 * t), inputs_at = CODE_BYTES + Inputs::at(g, 2 * (slice * SLICE + 8 * t));

    uint8* const table = dynamic_shared<uint8>();
    uint8* const ring = table + Weights::TABLE_BYTES;
    auto* const scalings = (Scaling*)(ring + STAGES * STAGE_BYTES);

    const uint32 ring_address = four_bit::shared_address(ring);
    const auto copy = [&](int step, int stage) {
        if (step < end) {
            const uint32 k = step * STEP, to = ring_address + stage * STAGE_BYTES;
            weights.copy(to, first_column, k, extent<N, COLUMNS>(first_column), extent<K, STEP>(k));
            Inputs::copy<THREADS, 2ll * K>(to + CODE_BYTES, (const uint8*)(x + first_token * K + k), tokens, 2 * extent<K, STEP>(k));
        }
        four_bit::commit_copies();
    };

    // Scales pass through registers, a step ahead, so that each is decoded once. A thread owns neighbours in memory.
    constexpr int OWNED = SPANS * COLUMNS / THREADS;
    typename Weights::Stored stored[OWNED];
    const auto each_owned = [&](auto visit) {
        const int within = threadIdx.x * OWNED / SPANS, span = threadIdx.x * OWNED % SPANS;
        EACH(i, OWNED) visit(stored[i], span + i, within);
    };
    const auto fetch = [&](int step) {
        each_owned([&](auto& one, int span, int within) {
            const int n = first_column + within, place = step * SPANS + span;
            one = weights.fetch(N % COLUMNS ? min(n, N - 1) : n, K % STEP ? min(place, K / SPAN - 1) : place);
        });
    };

    fetch(first);
    EACH(stage, STAGES - 1) copy(first + stage, stage);
    constexpr int QUADS = TOKENS * COLUMNS / 4;
    const Arrivals arrivals{(uint64*)(workspace + int64(gridDim.x) * QUADS) + tile};
    if (splits > 1 && threadIdx.x == 0) arrivals.open(arrivals.peek());
    weights.fill(table);

    float sums[OCTETS][4][4] = {};
    _Pragma("unroll 1")
    for (int step = first, stage = 0, spare = STAGES - 1; step < end; ++step, spare = stage, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        auto& scaling = scalings[step & 1];
        each_owned([&](auto& one, int span, int within) { scaling[span][within] = weights.scale(one, table); });
        fetch(min(step + 1, end - 1));  // ahead of the copies, or it would wait behind them
        four_bit::await_copies<STAGES - 2>();
        __syncthreads();  // this step has arrived, and no warp still reads the last one
        copy(step + STAGES - 1, spare);
        EACH(i, SLICE / SPAN) {
            const int span = slice * (SLICE / SPAN) + i, offset = stage * STAGE_BYTES;
            if (span * SPAN < extent<K, STEP>(step * STEP))
                multiply_span<Weights>(
                    sums, ring, offset + codes_at, offset + inputs_at, i * SPAN, *(const Eight<float>*)&scaling[span][column], table);
        }
    }

    // The slices are summed in their order, and then the splits in theirs.
    __syncthreads();
    auto* const sliced = (float(*)[TOKENS][PITCH])ring;
    EACH(o, OCTETS) EACH(odd, 2) {
        float row[8];
        EACH(c, 8) row[c] = sums[o][c / 2][c % 2 * 2 + odd];
        store_eight(&sliced[slice][8 * o + 2 * t + odd][column], row);
    }
    __syncthreads();

    const auto finish = [&](int quad, float4 sum) {
        const int n = first_column + quad * 4 % COLUMNS;
        Real* const row = out + (first_token + quad * 4 / COLUMNS) * N;
        float four[] = {sum.x, sum.y, sum.z, sum.w};
        if (bias) EACH(i, 4) four[i] += float(bias[min(n + i, N - 1)]);
        EACH(i, 4) if (n + i < N) row[n + i] = four[i];
    };
    for (int quad = threadIdx.x; quad < tokens * COLUMNS / 4; quad += THREADS) {
        float4 sum = {};
        EACH(i, SLICES) add_to(sum, *(const float4*)&sliced[i][quad * 4 / COLUMNS][quad * 4 % COLUMNS]);
        if (splits == 1) finish(quad, sum);
        else workspace[int64(blockIdx.x) * QUADS + quad] = sum;
    }
    if (splits == 1) return;

    bool& is_last = *(bool*)scalings;
    __syncthreads();
    if (threadIdx.x == 0) __threadfence(), is_last = arrivals.is_last_of(splits), __threadfence();
    __syncthreads();
    if (!is_last) return;
    for (int quad = threadIdx.x; quad < tokens * COLUMNS / 4; quad += THREADS) {
        float4 parts[MOST_SPLITS] = {}, sum = {};
        EACH(i, MOST_SPLITS) if (i < splits) parts[i] = __ldcg(workspace + (int64(i) * tiles + tile) * QUADS + quad);
        EACH(i, MOST_SPLITS) add_to(sum, parts[i]);
        finish(quad, sum);
    }
}
