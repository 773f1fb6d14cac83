// NormalFloat codes for `skinny_product`. A table gives both levels of a byte, so two weights cost an address and a
// load. Each lane has a copy of the table in a bank of its own.

inline int by_column(int row) { return row >> 3 & 7; }

struct Nf4 {
    static constexpr int PAIRS_BYTES = 256 * 128, TABLE_BYTES = PAIRS_BYTES + 256 * 4;  // the nested map comes last
    using Codes = Tile<COLUMNS, STEP / 2, by_column>;
    using Stored = BlockScales::Stored;

    const uint8* weight;
    BlockScales scales;
    const float* nested_map;

    void fill(uint8* table) const {
        EACH(round, PAIRS_BYTES / 16 / THREADS) {
            const int at = threadIdx.x + round * THREADS, byte = at / 8;
            const uint32 both = packed<Real>(LEVELS[byte >> 4], LEVELS[byte & 15]);
            ((uint4*)table)[at] = {both, both, both, both};
        }
        if (NESTED) for (int i = threadIdx.x; i < 256; i += THREADS) ((float*)(table + PAIRS_BYTES))[i] = nested_map[i];
        __syncthreads();
    }

    void copy(uint32 to, uint32 n, uint32 k, int columns, int inputs) const {
        Codes::copy<THREADS, K / 2>(to, weight + uint64(n) * (K / 2) + k / 2, columns, inputs / 2);
    }

    Stored fetch(uint32 n, uint32 span) const { return scales.fetch((n * (K / SPAN) + span) / (BLOCK / SPAN)); }
    float scale(Stored stored, const uint8* table) const { return scales.decode(stored, (const float*)(table + PAIRS_BYTES)); }

    static int at(int column, int k) { return Codes::at(column, k / 2); }

    // Eight columns by eight inputs, `k` inputs on from `at`.
    static void read(uint32 (&words)[8], const uint8* ring, int at, int k) {
        EACH(c, 8) words[c] = *(const uint32*)(ring + Codes::moved(at, c, k / 2));
    }

    static uint32 pair(const uint32 (&words)[8], int column, int j, const uint8* table) {
        return *(const uint32*)(table + four_bit::dot_of_bytes(words[column], 128u << 8 * j, threadIdx.x % 32 * 4));
    }

    static void pair_inputs(uint32 (&pairs)[4], uint4 x) { pairs[0] = x.x, pairs[1] = x.y, pairs[2] = x.z, pairs[3] = x.w; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) nf4_product(
    const Real* x, const Real* bias, Real* out, float4* workspace, int64 M, int64 splits,
    const uint8* weight, const void* absmax, const float* nested_absmax, const float* nested_map, const float* offset
) {
    const BlockScales scales{absmax, nested_absmax, NESTED ? *offset : 0.f};
    skinny_product(Nf4{weight, scales, nested_map}, x, bias, out, workspace, M, splits);
}
