// The instructions of `int4_attention/streamed.cuh`.
namespace streamed {
inline uint32 transposed(uint32 pair) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    return exchange(pair, [=](uint64* all) { return __byte_perm(all[8 * t + g / 2], all[8 * t + 4 + g / 2], g % 2 ? 0x7632 : 0x5410); });
}

inline uint32 two_bfloats(float low, float high) { return BFloat(low).bits | uint32(BFloat(high).bits) << 16; }
inline float power_of_two(float x) { return exp2f(x); }
}
