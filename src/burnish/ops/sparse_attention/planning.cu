// Puts similar queries in teams, and joins each team's lists into one. Both keep their sets as bits in shared memory.
//
// indices is [batch, queries, heads, length]. A sequence is one head of one batch, and has `places`: its queries, rounded
// up to whole windows.

// Instructions: the largest of a warp's numbers.
namespace planning {
inline int warp_max(int x) { return __reduce_max_sync(ALL_LANES, x); }
}
// End of the instructions.

constexpr int SKETCH_WORDS = BUCKETS / 32;
constexpr float WORTHWHILE = 0.7f;  // the longest union that is shared, over the lists' sum: its tiles have more rows
constexpr uint32 NO_PAGE = ~0u;

struct Lists {
    const Index* first;
    int64 batch_stride, query_stride, head_stride;
    int queries, heads, length;

    // Every APART-th entry from `slot` on, with all loads in flight together. Those that 32 bits cannot name are NO_PAGE.
    template <int APART, int COUNT> void read(uint32 (&pages)[COUNT], int sequence, int query, int slot) const {
        const Index* from = first + sequence / heads * batch_stride + query * query_stride + sequence % heads * head_stride + slot;
        const int left = query < queries ? length - slot : 0;
        EACH(i, COUNT) {
            const Index page = i * APART < left ? from[i * APART] : -1;
            pages[i] = page == int(page) ? page : NO_PAGE;
        }
    }
};

// How many different pages it takes, on average, to occupy so many buckets.
inline float distinct(int occupied) { return -BUCKETS * logf(1.f - min(occupied, BUCKETS - 1) / float(BUCKETS)); }

// One warp's work. The first free query starts a team, and takes in turn whoever shares most with it so far.
inline void choose_greedily(int (&order)[WINDOW], const uint16 (&common)[WINDOW][WINDOW]) {
    constexpr int OWNED = WINDOW / 32;
    int affinity[OWNED];
    bool is_taken[OWNED] = {};
    for (int place = 0; place < WINDOW; ++place) {
        int best = -1;
        EACH(i, OWNED) {
            if (place % TEAM == 0) affinity[i] = 0;
            if (!is_taken[i]) best = max(best, affinity[i] * WINDOW + WINDOW - 1 - int(32 * i + threadIdx.x));
        }
        const int chosen = WINDOW - 1 - planning::warp_max(best) % WINDOW;
        EACH(i, OWNED) affinity[i] += common[chosen][32 * i + threadIdx.x], is_taken[i] |= chosen == 32 * i + threadIdx.x;
        if (threadIdx.x == 0) order[place] = chosen;
    }
}

// A block a window. Pages are hashed to SPREAD buckets, of which a list's sketch keeps the first BUCKETS. Sizes are left
// at 0 for the teams that are worth a union, and at -1 for the others.
extern "C" __global__ void __launch_bounds__(FORMERS, 1024 / FORMERS) form_teams(
    const Index* indices, int64 batch_stride, int64 query_stride, int64 head_stride, int64 queries, int64 heads, int64 length,
    int64 pages, int64 places, int* orders, int* sizes
) {
    __shared__ uint32 sketches[WINDOW][SKETCH_WORDS + 1];  // the spare word puts neighbours in different banks
    __shared__ uint16 common[WINDOW][WINDOW];
    __shared__ int order[WINDOW];
    const Lists lists{indices, batch_stride, query_stride, head_stride, int(queries), int(heads), int(length)};
    const int windows = places / WINDOW, sequence = blockIdx.x / windows, first = blockIdx.x % windows * WINDOW;

    for (int at = threadIdx.x; at < WINDOW * SKETCH_WORDS; at += FORMERS) sketches[at / SKETCH_WORDS][at % SKETCH_WORDS] = 0;
    __syncthreads();
    for (int query = threadIdx.x / 32; query < WINDOW; query += FORMERS / 32)
        for (int slot = threadIdx.x % 32; slot < lists.length; slot += 32 * SKETCHED_AT_ONCE) {
            uint32 listed[SKETCHED_AT_ONCE];
            lists.read<32>(listed, sequence, first + query, slot);
            EACH(i, SKETCHED_AT_ONCE) {
                const uint32 mixed = listed[i] * 0x2c1b3c6d, bucket = (mixed ^ mixed >> 15) * 0x297a2d39 >> 8 & SPREAD - 1;
                if (bucket < BUCKETS && listed[i] < uint32(pages)) atomicOr(&sketches[query][bucket / 32], 1u << bucket % 32);
            }
        }
    __syncthreads();

    for (int pair = threadIdx.x; pair < WINDOW * WINDOW; pair += FORMERS) {
        int count = 0;
        EACH(w, SKETCH_WORDS) count += __popc(sketches[pair / WINDOW][w] & sketches[threadIdx.x % WINDOW][w]);
        common[pair / WINDOW][pair % WINDOW] = count;
    }
    __syncthreads();
    if (threadIdx.x < 32) choose_greedily(order, common);
    __syncthreads();

    if (threadIdx.x < WINDOW) orders[int64(blockIdx.x) * WINDOW + threadIdx.x] = first + order[threadIdx.x];
    if (threadIdx.x >= WINDOW / TEAM) return;
    uint32 joined[SKETCH_WORDS] = {};
    float apart = 0;
    for (int member = 0; member < TEAM; ++member) {
        const int query = order[threadIdx.x * TEAM + member];
        EACH(w, SKETCH_WORDS) joined[w] |= sketches[query][w];
        apart += distinct(common[query][query]);
    }
    int occupied = 0;
    EACH(w, SKETCH_WORDS) occupied += __popc(joined[w]);
    sizes[int64(blockIdx.x) * (WINDOW / TEAM) + threadIdx.x] = distinct(occupied) <= WORTHWHILE * apart ? 0 : -1;
}

// A bit for each member and each of SPAN pages. Neighbouring pages lie in different banks, since lists have runs of them.
struct Table {
    static constexpr uint32 SPAN = TABLE_WORDS * 32 / TEAM;
    uint32* words = dynamic_shared<uint32>();

    void clear() { for (int at = threadIdx.x; at < TABLE_WORDS / 4; at += UNITERS) ((uint4*)words)[at] = {}; }
    uint32 members(uint32 page) const { return words[page % TABLE_WORDS] >> page / TABLE_WORDS * TEAM & (1 << TEAM) - 1; }

    // Not zero if the bit was set already.
    uint32 set(uint32 page, uint32 bit) {
        bit <<= page / TABLE_WORDS * TEAM;
        return atomicOr(words + page % TABLE_WORDS, bit) & bit;
    }
};

// Fills a union of tokens up to a whole STEP with its first, which no member sees there. Then it turns the bits round:
// masks [steps, TEAM, STEP / 32] say which entries each member sees.
inline void finish_steps(int* listed, const int* bits, uint32* masks, int size) {
    for (int at = threadIdx.x; at < (size + STEP - 1) / STEP * STEP; at += UNITERS) {
        const int members = at < size ? bits[at] : 0;
        if (at >= size) listed[at] = listed[0];
        uint32 own = 0;
        EACH(member, TEAM) if (const uint32 mask = __ballot_sync(ALL_LANES, members >> member & 1); member == at % 32) own = mask;
        if (at % 32 < TEAM) masks[(at / STEP * TEAM + at % 32) * (STEP / 32) + at % STEP / 32] = own;
    }
}

// A block a team, with unions and bits [teams, room]. Members first set their bits. Then the first member to list a page
// adds it to the union, so the order is fixed. Bits cannot say that a query lists a page twice, so such a team gets no
// union. Query i lists no page from `horizon` + i on.
extern "C" __global__ void __launch_bounds__(UNITERS, 1024 / UNITERS) unite(
    const Index* indices, int64 batch_stride, int64 query_stride, int64 head_stride, int64 queries, int64 heads, int64 length,
    int64 pages, int64 places, const int* orders, int* sizes, int* unions, int* all_bits, uint32* masks, int64 room, int64 horizon
) {
    constexpr int LANES = UNITERS / TEAM, WARPS = UNITERS / 32, RUN = LANES * UNITED_AT_ONCE;  // lanes of a member
    __shared__ int counts[WARPS];
    __shared__ bool has_repeats;
    const Lists lists{indices, batch_stride, query_stride, head_stride, int(queries), int(heads), int(length)};
    const int sequence = blockIdx.x / uint32(places / TEAM), member = threadIdx.x / LANES, lane = threadIdx.x % 32;
    const int query = orders[int64(blockIdx.x) * TEAM + member];
    if (sizes[blockIdx.x] < 0) return;
    const int end = min(pages, horizon + query);
    int* const listed = unions + blockIdx.x * room, * const bits = all_bits + blockIdx.x * room;

    Table table;
    int size = 0;
    if (threadIdx.x == 0) has_repeats = false;
    for (uint32 low = 0; low < pages; low += Table::SPAN) {
        const uint32 span = min(max(end - int(low), 0), int(Table::SPAN));
        uint32 found[UNITED_AT_ONCE], repeats = 0;
        table.clear();
        __syncthreads();
        for (int slot = threadIdx.x % LANES; slot < lists.length; slot += RUN) {
            lists.read<LANES>(found, sequence, query, slot);
            EACH(i, UNITED_AT_ONCE) if (found[i] - low < span) repeats |= table.set(found[i] - low, 1 << member);
        }
        if (repeats) has_repeats = true;
        __syncthreads();

        for (int start = 0; start < lists.length; start += RUN) {
            lists.read<LANES>(found, sequence, query, start + threadIdx.x % LANES);
            uint32 members[UNITED_AT_ONCE];  // or 0 where another is the first
            int count = 0;
            EACH(i, UNITED_AT_ONCE) {
                members[i] = table.members((found[i] - low) % Table::SPAN);
                if (found[i] - low >= span || members[i] & (1 << member) - 1) members[i] = 0;
                count += members[i] != 0;
            }
            count = __reduce_add_sync(ALL_LANES, count);
            if (lane == 0) counts[threadIdx.x / 32] = count;
            __syncthreads();
            int next = size;
            EACH(warp, WARPS) next += warp < threadIdx.x / 32 ? counts[warp] : 0, size += counts[warp];
            EACH(i, UNITED_AT_ONCE) {
                const uint32 firsts = __ballot_sync(ALL_LANES, members[i]), at = next + __popc(firsts & (1u << lane) - 1);
                if (members[i]) listed[at] = found[i], bits[at] = members[i];
                next += __popc(firsts);
            }
            __syncthreads();
        }
    }
    if (masks) finish_steps(listed, bits, masks + blockIdx.x * (room * TEAM / 32), size);
    if (threadIdx.x == 0) sizes[blockIdx.x] = has_repeats ? -1 : size;
}
