// Instructions: four float32 atomics as one, which Hopper's L2 cache takes as one request.
inline void add_four_floats(float* to, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(__cvta_generic_to_global(to)), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
#else
    atomicAdd(to, a), atomicAdd(to + 1, b), atomicAdd(to + 2, c), atomicAdd(to + 3, d);
#endif
}
// End of the instructions.

constexpr int AHEAD = 4;  // edges whose rows a thread loads before it uses the first

template <class Wide> inline void add_pack(Wide* to, const Wide (&sums)[VECTOR]) {
    if constexpr (VECTOR == 4 && sizeof(Wide) == 4) add_four_floats(to, sums[0], sums[1], sums[2], sums[3]);
    else EACH(c, VECTOR) atomicAdd(to + c, sums[c]);
}

// An edge that is out of range reads row 0, which spares its loads a branch, and has the target -1.
struct Edge {
    int64 source, target;

    Edge(int64 from, int64 nodes, int64 to, int64 size) {
        from += from < 0 ? nodes : 0, to += to < 0 ? size : 0;
        const bool exists = uint64(from) < uint64(nodes) && uint64(to) < uint64(size);
        source = exists ? from : 0, target = exists ? to : -1;
    }
};

// An edge as a walk needs it: the bytes from the start of `x` to its row, and the same in `out` or -1.
struct __align__(16) Step { int64 from, to; };

// A team walks 2^walk_bits edges, at least AHEAD. It sums in registers for as long as the target stays the same.
//
// Checking an edge and finding its rows take several times the instructions of adding VECTOR channels. So the block
// does that once for each edge, into shared memory, where a spare place after each walk keeps teams in different banks.
extern "C" __global__ void __launch_bounds__(THREADS) scatter_messages(
    const Source* __restrict__ sources, int64 source_stride, const Target* __restrict__ targets, int64 target_stride,
    int64 edges, const Real* __restrict__ x, int64 nodes, int64 channels, Sum* __restrict__ out, int64 size,
    const Weight* __restrict__ weights, int64 weight_stride, int64 walk_bits, int64 slab_blocks
) {
    constexpr int TEAMS = THREADS / LANES;
    const Seat seat(slab_blocks);
    const int walk = 1 << walk_bits, team = threadIdx.x / LANES;
    Step* steps = dynamic_shared<Step>();
    Sum* factors = (Sum*)(steps + TEAMS * (walk + 1));
    for (int nth = threadIdx.x; nth < TEAMS * walk; nth += THREADS) {
        const int64 number = (seat.team - team) * walk + nth, at = min(number, edges - 1);
        // Indices are read once a slab, and should not push its rows out of the L2 cache.
        const Edge edge(__ldcs(sources + at * source_stride), nodes, __ldcs(targets + at * target_stride), size);
        const int64 to = number < edges && edge.target >= 0 ? edge.target * channels * int64(sizeof(Sum)) : -1;
        steps[nth + (nth >> walk_bits)] = {edge.source * channels * int64(sizeof(Real)), to};
        if (WEIGHTED && !PER_CHANNEL) factors[nth + (nth >> walk_bits)] = Sum(weights[at * weight_stride]);
    }
    __syncthreads();
    if (seat.channel >= channels) return;
    steps += team * (walk + 1), factors += team * (walk + 1), x += seat.channel, out += seat.channel;

    int64 open = -1;
    Sum sums[VECTOR] = {};
    _Pragma("unroll 1") for (int next = 0; next < walk; next += AHEAD) {
        int64 to[AHEAD];
        Sum sent[AHEAD][VECTOR], by[AHEAD][VECTOR];
        EACH(k, AHEAD) {
            const Step step = steps[next + k];
            to[k] = step.to;
            load_pack(sent[k], (const Real*)((const char*)x + step.from));
            if (PER_CHANNEL) load_pack(by[k], weights + min(seat.team * walk + next + k, edges - 1) * weight_stride + seat.channel);
            else EACH(c, VECTOR) by[k][c] = WEIGHTED ? factors[next + k] : Sum(1);
        }
        EACH(k, AHEAD) {
            if (to[k] != open) {
                if (open >= 0) add_pack((Sum*)((char*)out + open), sums);
                EACH(c, VECTOR) sums[c] = 0;
                open = to[k];
            }
            EACH(c, VECTOR) sums[c] += by[k][c] * sent[k][c];
        }
    }
    if (open >= 0) add_pack((Sum*)((char*)out + open), sums);
}

// The weights' gradient: x[source] * grad[target], which is summed over the channels unless PER_CHANNEL. A team takes
// all channels of one edge.
extern "C" __global__ void __launch_bounds__(THREADS) multiply_ends(
    const Source* __restrict__ sources, int64 source_stride, const Target* __restrict__ targets, int64 target_stride,
    int64 edges, const Real* __restrict__ x, int64 nodes, int64 channels, const Real* __restrict__ grad, int64 size,
    Weight* __restrict__ out
) {
    const Seat seat(gridDim.x);
    const int64 at = min(seat.team, edges - 1);
    const Edge edge(sources[at * source_stride], nodes, targets[at * target_stride], size);
    x += edge.source * channels, grad += max(edge.target, int64(0)) * channels;

    Sum sum = 0;
#pragma unroll 4
    for (int64 channel = seat.channel; channel < channels; channel += LANES * VECTOR) {
        Sum ours[VECTOR], theirs[VECTOR];
        load_pack(ours, x + channel), load_pack(theirs, grad + channel);
        EACH(c, VECTOR) sum += ours[c] = edge.target < 0 ? Sum(0) : ours[c] * theirs[c];
        if (PER_CHANNEL && seat.team < edges) store_pack(out + at * channels + channel, ours);
    }
    if (PER_CHANNEL) return;
    sum = lanes_total<1, LANES>(sum);
    if (seat.team < edges && seat.lane == 0) out[at] = Weight(sum);
}
