// The instruction of `sparse_attention/planning.cu`.
namespace planning {
inline int warp_max(int x) {
    return exchange(x, [](uint64* all) { int most = all[0]; EACH(i, 32) most = max(most, int(all[i])); return most; });
}
}
