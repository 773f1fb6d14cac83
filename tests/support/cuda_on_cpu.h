// Enough of CUDA and of Hopper's instructions to run a kernel's source on the CPU. Each thread is a fiber.
// Products and copies happen as late as the program allows, so a buffer that is reused too early gives wrong values.
// A warp runs as far ahead of the others as it may, and blocks differ in which warp and lane go first, so a missing
// barrier gives wrong values too.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#define __global__
#define __constant__ const
#define __shared__ static  // blocks run one after another
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __expf expf
#define INFINITE INFINITY
#define NOT_A_NUMBER NAN
#define EACH(i, count) for (int i = 0; i < (count); ++i)

using std::abs;
using uint8 = unsigned char;
using int8 = signed char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

struct alignas(8) uint2 { uint32 x, y; };
struct alignas(16) uint4 { uint32 x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
static struct { uint32 x; } threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From> To bits_as(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(uint32 x) { return bits_as<float>(x); }
inline uint32 __float_as_uint(float x) { return bits_as<uint32>(x); }
inline uint32 __umulhi(uint32 a, uint32 b) { return uint64(a) * b >> 32; }
inline int __ffs(uint32 x) { return __builtin_ffs(x); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(uint64 bits) { return __builtin_popcountll(bits); }
inline int __clz(uint32 x) { return x ? __builtin_clz(x) : 32; }
inline uint32 __byte_perm(uint32 a, uint32 b, uint32 picks) {
    uint32 result = 0;
    EACH(i, 4) result |= ((uint64(b) << 32 | a) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
inline float larger(float a, float b) { return a != a || b != b ? NAN : fmaxf(a, b); }
inline float lesser(float a, float b) { return a != a || b != b ? NAN : fminf(a, b); }

struct Half {
    uint16 bits;
    Half(float x) : bits(bits_as<uint16>(_Float16(x))) {}
    operator float() const { return bits_as<_Float16>(bits); }
};

struct BFloat {
    uint16 bits;
    BFloat(float x) { uint32 all = __float_as_uint(x); bits = x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16; }
    operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

inline uint32 two_halves(float low, float high) { return Half(low).bits | uint32(Half(high).bits) << 16; }

struct Meeting { int waiting = 0, held = 0; };
struct Barrier { int arrivals, missing, parity; std::function<void()> copy; };
struct Fiber { ucontext_t start; void* place[5]; bool started, done; std::deque<std::vector<std::function<void()>>> products{1}; };

static void* scheduler[5];
static std::vector<Fiber> fibers;
static std::map<int, Meeting> meetings;
static std::map<uint32, Barrier> barriers;
static std::function<void()> body;
static long progress;
static uint64 exchanged[1024];
static uint32 shared_size;
alignas(128) static uint8 shared_memory[256 << 10];

inline void fail(const char* why) { fprintf(stderr, "thread %u: %s\n", threadIdx.x, why); abort(); }
// swapcontext would make a system call at every switch.
[[gnu::noipa]] static void jump(void** place) { __builtin_longjmp(place, 1); }
[[gnu::noipa]] static void pause_fiber() { if (!__builtin_setjmp(fibers[threadIdx.x].place)) jump(scheduler); }
[[gnu::noipa]] static void resume(Fiber& fiber) {
    if (__builtin_setjmp(scheduler)) return;
    if (fiber.started) jump(fiber.place);
    fiber.started = true;
    setcontext(&fiber.start);
}

inline void meet(int name, int count) {
    Meeting& meeting = meetings[name];
    const int held = meeting.held;
    ++progress;
    if (++meeting.waiting == count) meeting.waiting = 0, ++meeting.held;
    while (meeting.held == held) pause_fiber();
}

inline void __syncwarp() { meet(threadIdx.x / 32, 32); }
inline void __syncthreads() { meet(-1, fibers.size()); }
inline void sync_first_warpgroup() { meet(-2, 128); }

template <class Read> auto exchange(uint64 mine, Read read) {
    exchanged[threadIdx.x] = mine;
    __syncwarp();
    const auto result = read(exchanged + threadIdx.x / 32 * 32);
    __syncwarp();
    return result;
}

// Every lane of a warp must take part, whatever the mask says.
template <class T> T __shfl_sync(uint32, T x, int lane, int width = 32) {
    uint64 mine = 0;
    memcpy(&mine, &x, sizeof x);
    return bits_as<T>(exchange(mine, [&](uint64* all) { return all[threadIdx.x % 32 / width * width + (lane & width - 1)]; }));
}
template <class T> T __shfl_xor_sync(uint32, T x, int mask) { return __shfl_sync(0, x, threadIdx.x % 32 ^ mask); }
template <class T> T __shfl_up_sync(uint32, T x, int by, int width = 32) {
    const int lane = threadIdx.x % width;
    return __shfl_sync(0, x, lane < by ? lane : lane - by, width);
}
template <class T> T __shfl_down_sync(uint32, T x, int by, int width = 32) {
    const int lane = threadIdx.x % width;
    return __shfl_sync(0, x, lane + by < width ? lane + by : lane, width);
}
inline int __reduce_add_sync(uint32, int x) {
    return exchange(x, [](uint64* all) { uint32 sum = 0; EACH(i, 32) sum += all[i]; return sum; });
}
inline uint32 __ballot_sync(uint32, bool x) { return __reduce_add_sync(0, uint32(x) << threadIdx.x % 32); }

inline bool __any_sync(uint32, bool x) { return __ballot_sync(0, x); }
inline bool __all_sync(uint32, bool x) { return !__ballot_sync(0, !x); }

// The block's other threads run before each atomic, so what a thread read earlier may be out of date.
template <class T, class Change> T atomically(T* at, Change change) {
    ++progress, pause_fiber(), ++progress;
    const T old = *at;
    return *at = change(old), old;
}
template <class T> T atomicAdd(T* at, std::common_type_t<T> x) { return atomically(at, [=](T old) { return old + x; }); }
template <class T> T atomicMin(T* at, std::common_type_t<T> x) { return atomically(at, [=](T old) { return min(old, x); }); }
template <class T> T atomicMax(T* at, std::common_type_t<T> x) { return atomically(at, [=](T old) { return max(old, x); }); }
template <class T> T atomicOr(T* at, std::common_type_t<T> x) { return atomically(at, [=](T old) { return old | x; }); }
template <class T> T atomicExch(T* at, std::common_type_t<T> x) { return atomically(at, [=](T) { return x; }); }
template <class T> T atomicCAS(T* at, std::common_type_t<T> expected, std::common_type_t<T> x) {
    return atomically(at, [=](T old) { return old == expected ? x : old; });
}
inline void __threadfence() {}
template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> T __ldcs(const T* at) { return *at; }

template <class Element> Element* dynamic_shared() { return (Element*)shared_memory; }
inline uint32 shared_start() { return 0; }
inline void init_barrier(uint32 at, int arrivals) { barriers[at] = {arrivals, arrivals, 0, nullptr}; }

inline void arrive(uint32 at) {
    Barrier& barrier = barriers.at(at);
    ++progress;
    if (!--barrier.missing) barrier.missing = barrier.arrivals, barrier.parity ^= 1;
}

inline void await(uint32 at, uint32 parity) {
    for (Barrier& barrier = barriers.at(at); barrier.parity == int(parity); pause_fiber())
        if (barrier.copy) barrier.copy(), barrier.copy = nullptr, arrive(at);
}

inline void copy_to_shared(uint32 target, const void* source, uint32 bytes, uint32 at) {
    if (target + bytes > shared_size || barriers.at(at).copy) fail("a copy leaves shared memory or overtakes another");
    memset(shared_memory + target, 0xff, bytes);
    barriers.at(at).copy = [=] { memcpy(shared_memory + target, source, bytes); };
}

template <class Element> float load_ahead(const Element* from) { return *from; }
inline void publish() {}
inline void begin_products() {}
inline void pin(float&) {}
inline uint32 opaque(uint32 x) { return x; }
template <int> void take_registers() {}
template <int> void yield_registers() {}
inline void commit_products() { fibers[threadIdx.x].products.emplace_back(); }

template <int PENDING> void await_products() {
    for (auto& groups = fibers[threadIdx.x].products; groups.size() > PENDING + 1; groups.pop_front())
        for (auto& product : groups.front()) product();
}

struct Tf32 {
    uint32 bits;
    operator float() const { return __uint_as_float(bits & 0xffffe000u); }
};

// About as Hopper adds: each term keeps 25 bits below the largest one's first, and the sum is cut to float32's 24.
template <int COUNT> float truncated_sum(const float (&terms)[COUNT]) {
    uint32 largest = 0;
    float plain = 0;
    for (float term : terms) largest = std::max(largest, __float_as_uint(term) & 0x7f800000u), plain += term;
    if (largest < 26u << 23 || largest == 0x7f800000u) return plain;
    const double unit = __uint_as_float(largest - (25u << 23)), per_unit = 1 / unit;
    long long units = 0;
    for (float term : terms) units += (long long)(term * per_unit);
    const float nearest = units * unit;
    return std::abs(nearest) > std::abs(units * unit) ? std::nextafter(nearest, 0.f) : nearest;
}

template <int COUNT> void multiply(float (&sums)[COUNT], uint32 a, uint32 b) {
    fibers[threadIdx.x].products.back().push_back([&sums, a, b] {
        const auto piece = [](uint32 operand, int row, int half) {
            const uint32 at = 16 * ((operand & 0xffff) + half * (operand >> 16) + row);
            if (at + 16 > shared_size) fail("an operand leaves shared memory");
            return (const OPERAND*)(shared_memory + at);
        };
        constexpr int WIDTH = 16 / sizeof(OPERAND);
        EACH(i, COUNT) {
            float terms[2 * WIDTH + 1] = {sums[i]};
            EACH(half, 2) {
                const OPERAND* row = piece(a, threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8, half);
                const OPERAND* column = piece(b, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, half);
                EACH(k, WIDTH) terms[1 + half * WIDTH + k] = float(row[k]) * float(column[k]);
            }
            sums[i] = truncated_sum(terms);
        }
    });
}

// Gives each warp a turn, which ends when it waits for another. It may wait by spinning, so a turn is bounded.
inline void run_warps(int threads, bool backwards) {
    constexpr int MOST_PASSES = 4096;
    const int warps = (threads + 31) / 32;
    EACH(turn, warps) {
        long before = -1;
        for (int pass = 0; pass < MOST_PASSES && before != progress; ++pass) {
            before = progress;
            EACH(lane, 32) {
                threadIdx.x = backwards ? 32 * (warps - turn) - 1 - lane : 32 * turn + lane;
                if (int(threadIdx.x) < threads && !fibers[threadIdx.x].done) resume(fibers[threadIdx.x]);
            }
        }
    }
}

template <class... Words> void run(void (*kernel)(Words...), int blocks, int threads, int shared_bytes, uint64* words, int count) {
    static_assert(((sizeof(Words) == 8) && ...), "a kernel takes pointers, int64 and double");
    if (count != sizeof...(Words)) fail("the kernel takes another number of arguments");
    constexpr int STACK = 64 << 10;
    static std::vector<char> stacks(1024 * STACK);
    body = [=] { int next = 0; std::apply(kernel, std::tuple<Words...>{bits_as<Words>(words[next++])...}); };
    for (gridDim.x = blocks, blockDim.x = threads, blockIdx.x = 0, shared_size = shared_bytes; int(blockIdx.x) < blocks; ++blockIdx.x) {
        memset(shared_memory, 0xff, sizeof shared_memory);
        fibers = std::vector<Fiber>(threads), meetings.clear(), barriers.clear();
        EACH(i, threads) {
            getcontext(&fibers[i].start);
            fibers[i].start.uc_stack = {stacks.data() + i * STACK, 0, STACK};
            makecontext(&fibers[i].start, [] { body(), fibers[threadIdx.x].done = true, ++progress, jump(scheduler); }, 0);
        }
        static bool backwards;
        backwards = !backwards;
        for (long before = -1; before != progress;) before = progress, run_warps(threads, backwards);
        for (auto& fiber : fibers) if (!fiber.done) fail("deadlock");
        for (auto& [_, barrier] : barriers) if (barrier.copy) fail("a copy outlives its block");
        EACH(i, 4096) if (shared_memory[shared_size + i] != 0xff) fail("a store leaves shared memory");
    }
}
