// Attention of 8 rows, which are heads of a group's queries, to keys and values of four bits.
//
// Each warp has a softmax of its own and takes every so many steps of the keys, so warps meet only at the end. Codes go
// from memory straight to the registers of the tensor cores' 16 x 16 operand, as code - 7.5. The scales multiply scores
// and weights, of which there are far fewer.
//
//     scores [16 keys, 8 rows] = keys [16, 16 channels] q [16 channels, 8 rows]
//     sums [16 channels, 8 rows] += values [16 channels, 16 keys] weights [16 keys, 8 rows]
//
// A product is the same in any order of channels. So lane 4 g + t takes what lies together in memory: quarter t of keys
// g and g + 8, and eighth g of values 2 t, 2 t + 1, 2 t + 8 and 2 t + 9. Its results are those of rows 2 t and 2 t + 1.

// Instructions: those that the softmax needs beyond `four_bit/instructions.cuh`.
namespace streamed {
// Of an 8 x 8 matrix, of which lane 4 g + t has columns 2 t and 2 t + 1 of row g.
inline uint32 transposed(uint32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

inline uint32 two_bfloats(float low, float high) {
    uint32 both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

inline float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
}
// End of the instructions.

constexpr int ROWS = 8, STEP = 16 * TILES, THREADS = 32 * WARPS;
constexpr int WORDS = (DIM + 7) / 8, K_WORDS = PADDED / 32, V_WORDS = PADDED / 64;  // of a vector, and a lane's shares
constexpr float LOWEST = -3e38f;  // as a first top. It is finite, so a hidden score's weight is 0 and not NaN
constexpr float SLACK = 6;  // by which a score may pass the top. After the first step, few then rescale the sums

// Codes j and j + 4 of a word, less 7.5. They are put into the mantissas of two 16.0, at the bit that is worth 1.
template <bool AS_BRAIN> inline uint32 levels(uint32 word, int j) {
    constexpr int ONE = AS_BRAIN ? 3 : 6;
    const uint32 moved = 4 * j < ONE ? word << (ONE - 4 * j) : word >> (4 * j - ONE);
    const uint32 lifted = four_bit::mask_and_set(moved, 0x000f000f << ONE, AS_BRAIN ? 0x41804180 : 0x4c004c00);
    return four_bit::add_pairs<AS_BRAIN>(lifted, AS_BRAIN ? 0xc1bcc1bc : 0xcde0cde0);
}

// The low or the high halves of two words.
inline uint32 halves(uint32 a, uint32 b, int high) { return __byte_perm(a, b, high ? 0x7632 : 0x5410); }

inline float widened(uint32 bits) {
    Real x = 0.f;
    x.bits = bits;
    return x;
}

// A lane's share of a vector, which starts at word `first` of it. Any codes will do where the vector has ended.
template <int COUNT> inline void load_codes(uint32 (&words)[COUNT], const uint32* from, int first) {
    constexpr int AT_ONCE = COUNT < ALIGNED_WORDS ? COUNT : ALIGNED_WORDS;
    struct alignas(4 * AT_ONCE) Piece { uint32 each[AT_ONCE]; };
    EACH(i, COUNT / AT_ONCE) if (DIM == PADDED || first + i * AT_ONCE < WORDS) {
        const Piece piece = ((const Piece*)from)[i];
        EACH(j, AT_ONCE) words[i * AT_ONCE + j] = piece.each[j];
    }
}

// A lane's share of a step's codes, and the scales of the key that has its number.
struct Step {
    uint32 k[TILES][2][K_WORDS] = {}, v[TILES][4][V_WORDS] = {}, k_scale, v_scale;
};

// One warp's state, for a lane's two rows. sums[m][i] is of channel 8 V_WORDS g + 2 m + i / 2 and row 2 t + i % 2.
struct Softmax {
    float sums[PADDED / 16][4] = {}, top[2] = {LOWEST, LOWEST}, total[2] = {};

    void make_room(const float (&scores)[TILES][4]) {
        float peak[2] = {top[0], top[1]};
        EACH(tile, TILES) EACH(i, 4) peak[i % 2] = fmaxf(peak[i % 2], scores[tile][i]);
        if (!__any_sync(ALL_LANES, peak[0] > top[0] + SLACK || peak[1] > top[1] + SLACK)) return;
        EACH(r, 2) {
            EACH(bit, 3) peak[r] = fmaxf(peak[r], __shfl_xor_sync(ALL_LANES, peak[r], 4 << bit));
            const float decay = streamed::power_of_two(top[r] - peak[r]);
            top[r] = peak[r], total[r] *= decay;
            EACH(m, PADDED / 16) sums[m][r] *= decay, sums[m][r + 2] *= decay;
        }
    }

    // A weight times a scale needs bf16's range. To have fp16's precision too, it is then the sum of two terms.
    void add(float (&weights)[4], const uint32 (&values)[4][V_WORDS]) {
        constexpr int TERMS = BRAIN ? 1 : 2;
        uint32 b[TERMS][2];
        EACH(term, TERMS) EACH(i, 2) {
            const uint32 pair = streamed::two_bfloats(weights[2 * i], weights[2 * i + 1]);
            weights[2 * i] -= __uint_as_float(pair << 16), weights[2 * i + 1] -= __uint_as_float(pair & 0xffff0000);
            b[term][i] = streamed::transposed(pair);
        }
        EACH(m, PADDED / 16) {
            uint32 a[4];
            EACH(i, 4) a[i] = levels<true>(halves(values[i / 2 * 2][m / 4], values[i / 2 * 2 + 1][m / 4], m / 2 % 2), m % 2 * 2 + i % 2);
            EACH(term, TERMS) four_bit::mma<true>(sums[m], a, b[term][0], b[term][1]);
        }
    }
};

// What the warps of a block leave in shared memory. The spare column spreads a warp's stores over the banks.
struct Results {
    float sums[WARPS][ROWS][PADDED + 1], top[WARPS][ROWS], total[WARPS][ROWS];
};

// q is [batch, queries, heads, 8 WORDS]. Strides of codes count words. Those of tokens are the constant pitches, so that a
// step's loads share one address. With one split it writes `out`, and otherwise parts [batch, queries, heads, splits, DIM]
// and their lses.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_WARPS / WARPS) attend_streamed(
    const uint4* q, const uint32* __restrict__ k, int64 k_batch, int64 k_head, const uint32* __restrict__ v, int64 v_batch, int64 v_head,
    const uint16* k_scales, int64 k_scale_batch, int64 k_scale_head, const uint16* v_scales, int64 v_scale_batch, int64 v_scale_head,
    const uint8* mask, int64 mask_batch, int64 mask_query, Real* out, float* parts, float* lses,
    int64 query_count, int64 key_count, int64 split_count, double score_rate
) {
    const int queries = query_count, keys = key_count, splits = split_count, row_tiles = (queries * GROUP + ROWS - 1) / ROWS;
    const int first_row = blockIdx.x % row_tiles * ROWS, part = blockIdx.x / row_tiles % splits;  // neighbours share L2
    const int batch = blockIdx.x / row_tiles / splits / KV_HEADS, head = blockIdx.x / row_tiles / splits % KV_HEADS;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const auto query_of = [&](int row) { return (first_row + row) / GROUP; };
    const auto place_of = [&](int row) { return ((int64(batch) * queries + query_of(row)) * KV_HEADS + head) * GROUP + (first_row + row) % GROUP; };

    k += batch * k_batch + head * k_head + g * int64(K_PITCH) + t * K_WORDS;
    v += batch * v_batch + head * v_head + 2 * t * int64(V_PITCH) + g * V_WORDS;
    k_scales += batch * k_scale_batch + head * k_scale_head;
    v_scales += batch * v_scale_batch + head * v_scale_head;

    // A warp asks for a whole step, 4 KB, and waits for it. The processor's other warps have work meanwhile.
    const auto fetch = [&](int first) {
        Step step;
        EACH(tile, TILES) EACH(i, 2) if (const int key = 16 * tile + 8 * i; key < keys - first - g)
            load_codes(step.k[tile][i], k + first * int64(K_PITCH) + key * int64(K_PITCH), t * K_WORDS);
        EACH(tile, TILES) EACH(i, 4) if (const int key = 16 * tile + i / 2 * 8 + i % 2; key < keys - first - 2 * t)
            load_codes(step.v[tile][i], v + first * int64(V_PITCH) + key * int64(V_PITCH), g * V_WORDS);
        const int64 own = min(first + lane % STEP, keys - 1);
        step.k_scale = k_scales[own * K_SCALE_PITCH], step.v_scale = v_scales[own * V_SCALE_PITCH];
        return step;
    };
    const int start = (part * WARPS + warp) * STEP, stride = splits * WARPS * STEP;
    Step step = fetch(start);

    uint32 q_pairs[K_WORDS][4] = {};  // of row g, paired as `levels` pairs the codes
    EACH(w, K_WORDS) if (query_of(g) < queries && t * K_WORDS + w < WORDS) {
        const uint4 eight = q[place_of(g) * WORDS + t * K_WORDS + w];
        EACH(j, 4) q_pairs[w][j] = j < 2 ? halves(eight.x, eight.z, j % 2) : halves(eight.y, eight.w, j % 2);
    }
    int ends[2];
    EACH(r, 2) ends[r] = query_of(2 * t + r) < queries ? query_of(2 * t + r) + 1 + keys - queries : 0;

    const float rate = score_rate;
    Softmax state;
    _Pragma("unroll 1")
    for (int first = start; first < keys; first += stride) {
        bool is_seen[TILES][4];
        EACH(tile, TILES) EACH(i, 4) {
            const int key = 16 * tile + i / 2 * 8;
            is_seen[tile][i] = key < ends[i % 2] - first - g;
            if (MASKED && is_seen[tile][i]) is_seen[tile][i] = (mask + batch * mask_batch + query_of(2 * t + i % 2) * mask_query + (first + g))[key];
        }

        float scores[TILES][4] = {};
        EACH(w, K_WORDS) EACH(half, 2) EACH(tile, TILES) {
            uint32 a[4];
            EACH(i, 4) a[i] = levels<BRAIN>(step.k[tile][i % 2][w], 2 * half + i / 2);
            four_bit::mma<BRAIN>(scores[tile], a, q_pairs[w][2 * half], q_pairs[w][2 * half + 1]);
        }
        uint32 scales[TILES][2];
        EACH(tile, TILES) EACH(i, 2) scales[tile][i] = __shfl_sync(ALL_LANES, halves(step.k_scale, step.v_scale, 0), 16 * tile + 8 * i + g);
        EACH(tile, TILES) EACH(i, 4) scores[tile][i] = is_seen[tile][i] ? scores[tile][i] * (widened(scales[tile][i / 2]) * rate) : -INFINITE;
        state.make_room(scores);
        EACH(tile, TILES) {
            float weights[4];
            EACH(i, 4) {
                const float weight = streamed::power_of_two(scores[tile][i] - state.top[i % 2]);
                state.total[i % 2] += weight;
                weights[i] = scores[tile][i] == -INFINITE ? 0.f : weight * widened(scales[tile][i / 2] >> 16);  // a hidden scale may be NaN
            }
            state.add(weights, step.v[tile]);
        }
        step = fetch(first + stride);
    }

    Results& all = *dynamic_shared<Results>();
    EACH(r, 2) {
        const float total = among_lanes<plus, 4>(state.total[r]);
        if (g == 0) all.top[warp][2 * t + r] = state.top[r], all.total[warp][2 * t + r] = total;
        EACH(c, 8 * V_WORDS) all.sums[warp][2 * t + r][8 * V_WORDS * g + c] = state.sums[c / 2][c % 2 * 2 + r];
    }
    __syncthreads();

    _Pragma("unroll 1")
    for (int at = threadIdx.x; at < min(ROWS, queries * GROUP - first_row) * DIM; at += THREADS) {
        const int row = at / DIM, channel = at % DIM;
        float top = LOWEST, total = 0, sum = 0;
        EACH(w, WARPS) top = fmaxf(top, all.top[w][row]);
        EACH(w, WARPS) {
            const float decay = streamed::power_of_two(all.top[w][row] - top);
            total += decay * all.total[w][row], sum += decay * all.sums[w][row][channel];
        }
        const float mean = total == 0 ? 0.f : sum / total;
        const int64 place = place_of(row) * splits + part;
        if (splits == 1) out[place * DIM + channel] = mean;
        else parts[place * DIM + channel] = mean;
        if (splits > 1 && channel == 0) lses[place] = (top + log2f(total)) * 0.69314718f;
    }
}
