// Instructions: asynchronous copies, and arithmetic on pairs of 16-bit numbers.
namespace four_bit {
// The compiler would work an address out anew for each use, if it knew how.
inline uint32 kept(uint32 offset) { asm volatile("" : "+r"(offset)); return offset; }
template <class Element> inline const Element* kept(const Element* pointer) { asm volatile("" : "+l"(pointer)); return pointer; }
inline uint32 shared_address(const void* pointer) { return kept(uint32(__cvta_generic_to_shared(pointer))); }

inline void copy_16_bytes(uint32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
inline void copy_4_bytes(uint32 to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> inline void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Barrier 0 is the whole block's.
template <int THREADS> inline void sync_team(int team) { asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(THREADS) : "memory"); }

// Lane 8 i + r names row r of matrix i, of 8 x 8 halfwords. Lane 4 g + t gets column g of rows 2 t and 2 t + 1 of each.
inline void read_transposed(uint32 (&words)[4], uint32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

#define MMA(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <bool BRAIN> inline void mma(float (&d)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
    if (BRAIN) MMA("bf16"); else MMA("f16");
}

template <bool BRAIN> inline uint32 multiply_add_pairs(uint32 a, uint32 b, uint32 c) {
    if (BRAIN) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

template <bool BRAIN> inline uint32 add_pairs(uint32 a, uint32 b) {
    if (BRAIN) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3f803f80), "r"(b));  // sm_80 has no such addition
    else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// a & mask | bits. The compiler would take an instruction for each constant.
inline uint32 mask_and_set(uint32 a, uint32 mask, uint32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(bits));
    return a;
}

inline uint32 dot_of_bytes(uint32 a, uint32 b, uint32 addend) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(addend) : "r"(a), "r"(b));
    return addend;
}
}
// End of the instructions.

template <class> constexpr bool is_brain = false;
template <> constexpr bool is_brain<BFloat> = true;
constexpr bool BRAIN = is_brain<Real>;
