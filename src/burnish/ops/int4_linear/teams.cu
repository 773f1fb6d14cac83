// out [M, N] = x [M, K] times INT4 weights, for a small M. The time goes into reading the weights, and a layer is read in
// a few round trips to memory. So nothing is loaded but through rings of asynchronous copies, which are full at once.
//
// K is cut into steps, which are dealt out to TEAMS * SPLITS slices. A block takes TOKENS rows of x, COLUMNS outputs and
// TEAMS slices. A team of warps has a slice, a ring and a barrier of its own, and computes while the others wait. Each
// of its warps takes a strip of 32 columns. The slices are summed as one binary tree, however blocks share them.
//
// The weights are the tensor cores' 16 x 16 operand, so 8 tokens fill a product. They enter it unscaled, and each SPAN
// of K is scaled as a float32 sum. A product is the same in any order of columns and of K. So of a strip's 32 columns
// by 32 inputs, lane 4 g + t takes the four columns of halfword g of the zero points, and inputs 8 t to 8 t + 7.

constexpr int STEP = 128, STEPS = (K + STEP - 1) / STEP, SPANS = STEP / SPAN, SLICES = TEAMS * SPLITS;
constexpr int TEAM = COLUMNS, THREADS = TEAMS * TEAM, OCTETS = (TOKENS + 7) / 8;

inline int by_token(int row) { return (row & 1) << 2; }
inline int by_input(int row) { return !AWQ ? (row & 3) << 1 : COLUMNS == 128 ? row >> 3 & 3 : row & 1 | row >> 2 & 6; }
using Inputs = Tile<TOKENS, STEP * 2, by_token>;
using Codes = Tile<AWQ ? STEP : STEP / 8, AWQ ? COLUMNS / 2 : COLUMNS * 4, by_input>;

// Where a stage has its parts, in bytes.
constexpr int INPUTS_AT = COLUMNS * STEP / 2, SCALES_AT = INPUTS_AT + TOKENS * STEP * 2;
constexpr int ZEROS_AT = SCALES_AT + SPANS * COLUMNS * sizeof(Scale);
static_assert(ZEROS_AT + SPANS * COLUMNS / 2 <= STAGE_BYTES && STAGE_BYTES % 128 == 0, "stages start in the same bank");

// The column of nibble i of a row's halfword `quad`.
inline int column_of(int quad, int i) { return AWQ ? quad / 2 * 8 + quad % 2 + 2 * i : 4 * quad + i; }

constexpr uint32 BOTH_SIGNS = 0x80008000;

// Nibble i of both halves of a word, times `sign`, plus `addend`. The four pairs of a word share one shift.
inline uint32 decoded(uint32 word, int i, uint32 addend, uint32 sign = 0) {
    const int place = i % 2 * 4;
    return four_bit::multiply_add_pairs<BRAIN>(word >> i / 2 * 8 & 0x000f000fu << place, twice_unit_at(place) | sign, addend);
}

using four_bit::kept;

// A thread's share of its team's copies.
struct Loader {
    static constexpr int PIECE = 16 / sizeof(Scale);
    const Codes::Copy<TEAM, AWQ ? N / 2 : 4ll * N> of_codes{};
    const Inputs::Copy<TEAM, 2ll * K> of_inputs{};
    const int member = threadIdx.x % TEAM, tokens, columns;
    const uint32 codes_to = kept(of_codes.target()), inputs_to = kept(of_inputs.target());
    const uint8 *inputs_from, *codes_from;
    const uint32* zeros_from;
    const Scale* scales_from;

    // The tensors start at the block's first token and first column.
    Loader(const Real* x, const uint8* qweight, const uint32* qzeros, const Scale* scales, int tokens, int columns)
        : tokens(tokens), columns(columns), inputs_from(kept((const uint8*)x + of_inputs.source())),
          codes_from(kept(qweight + of_codes.source())), zeros_from(kept(qzeros + member)), scales_from(kept(scales + member * PIECE)) {}

    void copy(uint32 stage, uint32 step) const {
        const int inputs = extent<K, STEP>(step * STEP);
        of_codes.start(stage, codes_to, codes_from + step * (STEP / 2ull * N), AWQ ? inputs : inputs / 8, AWQ ? columns / 2 : columns * 4);
        of_inputs.start(stage + INPUTS_AT, inputs_to, inputs_from + step * (2ull * STEP), tokens, 2 * inputs);
        EACH(span, SPANS) if (span * SPAN < inputs) {
            const uint64 group = (step * SPANS + span) / (GROUP / SPAN);
            if (member * PIECE < columns)
                four_bit::copy_16_bytes(stage + SCALES_AT + span * COLUMNS * sizeof(Scale) + 16 * member, scales_from + group * N);
            if (member * 8 < columns) four_bit::copy_4_bytes(stage + ZEROS_AT + span * COLUMNS / 2 + 4 * member, zeros_from + group * (N / 8));
        }
    }
};

// A lane's share of a warp's strip.
struct Lane {
    uint32 quad, codes_at, inputs_at, zeros_at, scales_at, own_half, zero_offset;
    float sums[OCTETS][2][4] = {};

    Lane(uint32 zero_offset) : zero_offset(zero_offset) {
        const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, strip = threadIdx.x % TEAM / 32;
        quad = 8 * strip + g;
        codes_at = kept(AWQ ? Codes::at(lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2, 16 * strip) : Codes::at(t, 16 * quad));
        inputs_at = kept(Inputs::at(g % TOKENS, 16 * t));
        zeros_at = kept(quad / 2 * 4), scales_at = kept(column_of(quad, 0) * sizeof(Scale));
        own_half = kept(quad % 2 ? 0x3232 : 0x1010);
    }

    // Of the 32 inputs from k on. In GPTQ, word c is column c, and its nibble j is inputs j and j + 4. In AWQ, word j is
    // inputs 2 j and 2 j + 1, and its nibble c is column c.
    void read_codes(uint32 (&words)[4], const uint8* stage, uint32 address, int k) const {
        if (AWQ) return four_bit::read_transposed(words, address + Codes::moved(codes_at, k, 0));
        const uint4 four = *(const uint4*)(stage + Codes::moved(codes_at, k / 8, 0));
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }

    // Paired as the codes are.
    void read_inputs(uint32 (&pairs)[4], const uint8* stage, int octet, int k) const {
        const uint4 x = *(const uint4*)(stage + INPUTS_AT + Inputs::moved(inputs_at, 8 * octet, 2 * k));
        const uint32 stored[] = {x.x, x.y, x.z, x.w};
        EACH(j, 4) pairs[j] = AWQ ? stored[j] : __byte_perm(stored[j / 2], stored[j / 2 + 2], j % 2 ? 0x7632 : 0x5410);
    }

    // `address` is that of `stage` in shared memory.
    void multiply_span(const uint8* stage, uint32 address, int span) {
        uint32 zeros[4];  // twice the zero point, negated
        const uint32 word = ((const uint32*)(stage + ZEROS_AT + zeros_at))[span * COLUMNS / 8] + (AWQ ? 0 : zero_offset);
        EACH(c, 4) zeros[c] = decoded(__byte_perm(word, 0, own_half), c, 0, BOTH_SIGNS);
        float unscaled[OCTETS][2][4] = {};
        EACH(part, SPAN / 32) {
            uint32 x[OCTETS][4], words[4];
            read_codes(words, stage, address, span * SPAN + 32 * part);
            EACH(o, OCTETS) read_inputs(x[o], stage, o, span * SPAN + 32 * part);
            EACH(half, 2) EACH(tile, 2) {
                uint32 a[4];
                EACH(i, 4) {
                    const int c = 2 * tile + i % 2, j = 2 * half + i / 2;
                    a[i] = decoded(words[AWQ ? j : c], AWQ ? c : j, zeros[c]);
                }
                EACH(o, OCTETS) four_bit::mma<BRAIN>(unscaled[o][tile], a, x[o][2 * half], x[o][2 * half + 1]);
            }
        }
        const Scale* const scales = (const Scale*)(stage + SCALES_AT + scales_at) + span * COLUMNS;
        EACH(c, 4) {
            const float scale = scales[column_of(0, c)];
            EACH(o, OCTETS) EACH(odd, 2) sums[o][c / 2][c % 2 * 2 + odd] += unscaled[o][c / 2][c % 2 * 2 + odd] * scale;
        }
    }

    // By token and by quad.
    template <int PITCH> void store(float4 (&to)[TOKENS][PITCH]) const {
        EACH(o, OCTETS) EACH(odd, 2) {
            const auto& own = sums[o];
            const int token = 8 * o + threadIdx.x % 4 * 2 + odd;
            if (token < TOKENS) to[token][quad] = {own[0][odd], own[0][2 + odd], own[1][odd], own[1][2 + odd]};
        }
    }
};

// Of COUNT terms from `first` on. Its left branch is a power of two, so a tree of such trees is such a tree.
template <int COUNT, class Term> inline float4 tree_sum(Term term, int first = 0) {
    if constexpr (COUNT == 1) return term(first);
    else {
        constexpr int LEFT = COUNT > 16 ? 16 : COUNT > 8 ? 8 : COUNT > 4 ? 4 : COUNT > 2 ? 2 : 1;
        const float4 a = tree_sum<LEFT>(term, first), b = tree_sum<COUNT - LEFT>(term, first + LEFT);
        return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
}

// With more than one split, `workspace` has a tile of floats and a word for each block.
extern "C" __global__ void __launch_bounds__(THREADS, 1) int4_teams(
    const Real* x, const Real* bias, Real* out, float4* workspace, int64 M,
    const uint8* qweight, const uint32* qzeros, const Scale* scales, int64 zero_offset
) {
    constexpr int QUADS = COLUMNS / 4;
    const uint32 tile = blockIdx.x / SPLITS, split = blockIdx.x % SPLITS;
    const uint32 batches = TOKENS < 16 ? 1 : (M + TOKENS - 1) / TOKENS;  // neighbours read the same weights, and find them in L2
    const int64 first_token = int64(tile % batches) * TOKENS, first_column = tile / batches * COLUMNS;
    const int tokens = kept(min(M - first_token, int64(TOKENS))), columns = extent<N, COLUMNS>(first_column);
    const Loader loader{
        x + first_token * K, qweight + (AWQ ? first_column / 2 : first_column * 4), qzeros + first_column / 8,
        scales + first_column, tokens, columns};

    const int team = __shfl_sync(ALL_LANES, threadIdx.x / TEAM, 0);  // which tells the compiler that lanes agree on it
    const int slice = split * TEAMS + team;
    const uint8* const ring = dynamic_shared<uint8>() + team * STAGES * STAGE_BYTES;
    const uint32 ring_address = four_bit::shared_address(ring);
    const auto copy = [&](int step, int offset) {
        if (step < STEPS) loader.copy(ring_address + offset, step);
        four_bit::commit_copies();
    };
    const Arrivals arrivals{(uint64*)(workspace + int64(gridDim.x) * TOKENS * QUADS) + tile};
    const bool counts = SPLITS > 1 && threadIdx.x == 0;
    const uint64 seen = counts ? arrivals.peek() : 0;  // ahead of the copies, or it would wait behind them
    _Pragma("unroll 1")
    for (int stage = 0; stage < STAGES - 1; ++stage) copy(slice + stage * SLICES, stage * STAGE_BYTES);

    const int quad = threadIdx.x % QUADS;  // that this thread finishes
    Real addends[4] = {0.f, 0.f, 0.f, 0.f};
    if (bias && 4 * quad < columns) EACH(i, 4) addends[i] = bias[first_column + column_of(quad, i)];
    if (counts) arrivals.open(seen);

    Lane lane(zero_offset);
    _Pragma("unroll 1")
    for (int step = slice, current = 0, spare = (STAGES - 1) * STAGE_BYTES; step < STEPS; step += SLICES) {
        four_bit::await_copies<STAGES - 2>();
        TEAM == 32 ? __syncwarp() : four_bit::sync_team<TEAM>(team);  // this step has arrived, and no warp still reads the last
        copy(step + (STAGES - 1) * SLICES, spare);
        EACH(span, SPANS) if (span * SPAN < extent<K, STEP>(step * STEP)) lane.multiply_span(ring + current, ring_address + current, span);
        spare = current, current = current == (STAGES - 1) * STAGE_BYTES ? 0 : current + STAGE_BYTES;
    }

    auto* const sliced = dynamic_shared<float4[TOKENS][QUADS + 1]>();  // padded, so that rows start in different banks
    __syncthreads();
    lane.store(sliced[team]);
    __syncthreads();

    const auto each_token = [&](auto visit) {
        if (4 * quad < columns) for (int token = threadIdx.x / QUADS; token < tokens; token += THREADS / QUADS) visit(token);
    };
    const auto part = [&](int of_split, int token) { return workspace + ((int64(tile) * SPLITS + of_split) * TOKENS + token) * QUADS + quad; };
    const auto finish = [&](int token, float4 sum) {
        const float four[] = {sum.x, sum.y, sum.z, sum.w};
        EACH(i, 4) out[(first_token + token) * N + first_column + column_of(quad, i)] = four[i] * UNITS + addends[i];
    };
    each_token([&](int token) {
        const float4 sum = tree_sum<TEAMS>([&](int i) { return sliced[i][token][quad]; });
        if (SPLITS == 1) finish(token, sum);
        else *part(split, token) = sum;
    });
    if (SPLITS == 1) return;

    bool& is_last = *dynamic_shared<bool>();
    __syncthreads();
    if (counts) __threadfence(), is_last = arrivals.is_last_of(SPLITS), __threadfence();
    __syncthreads();
    if (is_last) each_token([&](int token) { finish(token, tree_sum<SPLITS>([&](int i) { return __ldcg(part(i, token)); })); });
}
