// CUDA overloads these for float, where C's own would round through double.
using std::fma;
using std::sqrt;

inline void prefetch_line(const void*) {}
