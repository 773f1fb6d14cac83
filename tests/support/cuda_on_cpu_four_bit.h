// The instructions of `four_bit/instructions.cuh`. A copy spoils its target at once, and lands as late as the program allows.
namespace four_bit {
template <class Address> Address kept(Address address) { return address; }
inline uint32 shared_address(const void* pointer) { return (const uint8*)pointer - shared_memory; }
inline void copy_bytes(uint32 address, const void* from, int bytes) {
    uint8* const to = shared_memory + address;
    if ((uint64(to) | uint64(from)) % bytes) fail("a copy is not aligned");
    memset(to, 0xff, bytes);
    fibers[threadIdx.x].products.back().push_back([=] { memcpy(to, from, bytes); });
}
inline void copy_16_bytes(uint32 address, const void* from) { copy_bytes(address, from, 16); }
inline void copy_4_bytes(uint32 address, const void* from) { copy_bytes(address, from, 4); }
inline void commit_copies() { commit_products(); }
template <int PENDING> void await_copies() { await_products<PENDING>(); }

template <int THREADS> void sync_team(int team) {
    if (team > 14) fail("a block has 16 barriers");
    meet(-100 - team, THREADS);
}

inline void read_transposed(uint32 (&words)[4], uint32 row) {
    if (row % 16) fail("a matrix's row is not aligned");
    exchange(row, [&](uint64* rows) {
        const auto at = [&](int r) -> uint32 { return ((uint16*)(shared_memory + rows[r]))[threadIdx.x % 32 / 4]; };
        EACH(i, 4) words[i] = at(8 * i + threadIdx.x % 4 * 2) | at(8 * i + threadIdx.x % 4 * 2 + 1) << 16;
        return 0;
    });
}

template <bool BRAIN> float half_of(uint32 pair, int which) {
    const uint16 bits = pair >> 16 * which;
    return BRAIN ? __uint_as_float(uint32(bits) << 16) : float(bits_as<_Float16>(bits));
}

template <bool BRAIN> void mma(float (&d)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
    static float warps[32][16 + 8][16];  // the rows of A, and then the columns of B
    auto& lines = warps[threadIdx.x / 32];
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    EACH(i, 4) EACH(odd, 2) lines[g + i % 2 * 8][2 * t + odd + i / 2 * 8] = half_of<BRAIN>(a[i], odd);
    EACH(i, 2) EACH(odd, 2) lines[16 + g][2 * t + odd + i * 8] = half_of<BRAIN>(i ? b1 : b0, odd);
    __syncwarp();
    EACH(i, 4) EACH(k, 16) d[i] += lines[g + i / 2 * 8][k] * lines[16 + 2 * t + i % 2][k];
    __syncwarp();
}

template <bool BRAIN> uint32 add_pairs(uint32 a, uint32 b) {
    uint32 both = 0;
    EACH(i, 2) both |= uint32(std::conditional_t<BRAIN, BFloat, Half>(half_of<BRAIN>(a, i) + half_of<BRAIN>(b, i)).bits) << 16 * i;
    return both;
}

template <bool BRAIN> uint32 multiply_add_pairs(uint32 a, uint32 b, uint32 c) {
    uint32 both = 0;
    EACH(i, 2) {
        const float exact = fmaf(half_of<BRAIN>(a, i), half_of<BRAIN>(b, i), half_of<BRAIN>(c, i));
        both |= uint32(std::conditional_t<BRAIN, BFloat, Half>(exact).bits) << 16 * i;
    }
    return both;
}

inline uint32 mask_and_set(uint32 a, uint32 mask, uint32 bits) { return a & mask | bits; }

inline uint32 dot_of_bytes(uint32 a, uint32 b, uint32 addend) {
    EACH(i, 4) addend += (a >> 8 * i & 255) * (b >> 8 * i & 255);
    return addend;
}
}
