// Integer codes for `skinny_product`. A code in the low bits of MAGIC is a number that exceeds MAGIC by the code, so
// two weights cost a shift, a mask and a subtraction, all exact.

constexpr uint32 MAGIC = BRAIN ? 0x43004300 : 0x64006400;  // twice 128 or 1024

inline int by_input(int row) { return AWQ ? (row >> 3 & 3) << 1 : (row & 1) | (row & 2) << 1; }

struct Int4 {
    static constexpr bool HAS_ZEROS = true, SCALES_ALONG_K = false;
    static constexpr int TABLE_BYTES = 0;
    using Codes = Tile<AWQ ? STEP : STEP / 8, AWQ ? COLUMNS / 2 : COLUMNS * 4, by_input>;
    struct Stored {
        Scale scale = 0.f;
        uint32 zeros;
    };

    const uint8* qweight;
    const uint32* qzeros;
    const Scale* scales;
    uint32 zero_offset;

    void fill(uint8*) const {}

    void copy(uint32 to, uint32 n, uint32 k, int columns, int inputs) const {
        if (AWQ) Codes::copy<THREADS, N / 2>(to, qweight + n / 2 + uint64(k) * (N / 2), inputs, columns / 2);
        else Codes::copy<THREADS, 4ll * N>(to, qweight + 4ll * n + uint64(k / 8) * (4ll * N), inputs / 8, columns * 4);
    }

    Stored fetch(int n, uint32 span) const {
        const int group = span / (GROUP / SPAN);
        return {scales[group * N + n], qzeros[group * (N / 8) + (n >> 3)]};
    }

    float scale(Stored stored, const uint8*) const { return stored.scale; }

    // Twice -(MAGIC + zero point).
    uint32 zero(Stored stored, uint32 n) const {
        return ((stored.zeros + zero_offset) >> 4 * nibble_of(n % 8) & 15) * 0x10001 + (MAGIC | 0x80008000);
    }

    static int at(int column, int k) { return AWQ ? Codes::at(k, column / 2) : Codes::at(k / 8, column * 4); }

    // Eight columns by eight inputs, `k` inputs on from `at`.
    static void read(uint32 (&words)[8], const uint8* ring, int at, int k) {
        if (AWQ) EACH(i, 8) words[i] = *(const uint32*)(ring + Codes::moved(at, k + i, 0));
        else EACH(i, 2) {
            const uint4 four = *(const uint4*)(ring + Codes::moved(at, k / 8, 16 * i));
            words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
        }
    }

    // Pair j is inputs 2 j and 2 j + 1 in AWQ. In GPTQ it is j and j + 4, which lie 16 bits apart.
    static uint32 pair(const uint32 (&words)[8], int column, int j, uint32 zero, const uint8*) {
        const uint32 codes = AWQ ? __byte_perm(words[2 * j], words[2 * j + 1], column % 2 ? 0x7632 : 0x5410) >> column / 2 * 4 : words[column] >> 4 * j;
        return four_bit::add_pairs<BRAIN>(four_bit::mask_and_set(codes, 0x000f000f, MAGIC), zero);
    }

    static void pair_inputs(uint32 (&pairs)[4], uint4 x) {
        const uint32 stored[] = {x.x, x.y, x.z, x.w};
        EACH(j, 4) pairs[j] = AWQ ? stored[j] : __byte_perm(stored[j / 2], stored[j / 2 + 2], j % 2 ? 0x7632 : 0x5410);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) int4_product(
    const Real* x, const Real* bias, Real* out, float4* workspace, int64 M, int64 splits,
    const uint8* qweight, const uint32* qzeros, const Scale* scales, int64 zero_offset
) {
    skinny_product(Int4{qweight, qzeros, scales, uint32(zero_offset)}, x, bias, out, workspace, M, splits);
}
