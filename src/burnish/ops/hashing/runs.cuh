// Running sums, and runs of uneven length that are dealt evenly to threads. All lanes of a warp make each call together.

// Over this lane and those before it, in each group of WIDTH lanes.
template <int WIDTH> inline uint32 running_sum(uint32 sum) {
    EACH(bit, 5) if (1 << bit < WIDTH) {
        const uint32 earlier = __shfl_up_sync(ALL_LANES, sum, 1 << bit, WIDTH);
        sum += threadIdx.x % WIDTH >= 1 << bit ? earlier : 0;
    }
    return sum;
}

// The sum of `mine` over the threads before this one. `total` becomes that over the block. A barrier must lie between
// two calls.
inline uint32 sum_before(uint32 mine, uint32& total) {
    __shared__ uint32 of_warp[32];
    const uint32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, sum = running_sum<32>(mine);
    if (lane == 31) of_warp[warp] = sum;
    __syncthreads();
    const uint32 theirs = lane < blockDim.x / 32 ? of_warp[lane] : 0;
    total = __reduce_add_sync(ALL_LANES, theirs);
    return sum - mine + __reduce_add_sync(ALL_LANES, lane < warp ? theirs : 0);
}

// Each of WIDTH lanes brings a run of places in an array. Laid end to end, they have `total` items.
template <int WIDTH> struct Runs {
    uint32 end, total, shift;

    Runs(uint32 first, uint32 length) : end(running_sum<WIDTH>(length)) {
        total = of(WIDTH - 1, end), shift = first - (end - length);
    }

    template <class Value> static Value of(int lane, Value mine) { return __shfl_sync(ALL_LANES, mine, lane, WIDTH); }

    // The lane whose run has the nth item, by bisection.
    int owner(uint32 nth) const {
        int lane = 0;
        EACH(bit, 5) if (const int gap = WIDTH / 2 >> bit) lane += of(lane + gap - 1, end) <= nth ? gap : 0;
        return lane;
    }

    uint32 place(uint32 nth, int owner) const { return nth + of(owner, shift); }
};
