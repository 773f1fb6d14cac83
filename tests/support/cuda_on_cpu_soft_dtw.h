// The instructions of ops/soft_dtw/tile.cuh. The first flushes subnormal results to zero.
inline float dtw_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float dtw_log2(float x) { return log2f(x); }
inline uint32 dtw_acquire(const uint32* at) { return *at; }
inline void dtw_release(uint32* at, uint32 x) { *at = x; }
inline double dtw_unfused_product(double a, double b) { return a * b; }
