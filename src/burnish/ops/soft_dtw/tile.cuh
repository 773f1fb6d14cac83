// A block is one warp, and takes one tile of one pair's table R. Lane i has row i.
// R is a double whatever Real is: it outgrows gamma by more than a float resolves.

// Instructions: the wavefront waits for these, so each is the lightest that will do.
inline float dtw_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
inline float dtw_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
inline double dtw_unfused_product(double a, double b) { return __dmul_rn(a, b); }
inline uint32 dtw_acquire(const uint32* at) {
    uint32 x;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(x) : "l"(at) : "memory");
    return x;
}
inline void dtw_release(uint32* at, uint32 x) {
    asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(at), "r"(x) : "memory");
}
// End of the instructions.

constexpr int SIDE = 32;
constexpr double FAR = 1e290;  // stands for infinity, whose differences would be NaN
constexpr double LOG2_E = 1.4426950408889634;

// The table holds R times `scale`. For floats that makes an exponential and a logarithm one instruction each.
template <class> struct Softmin {
    double scale;
    explicit Softmin(double gamma) : scale(LOG2_E / gamma) {}
    float odds(double gap) const { return dtw_exp2(float(gap)); }
    double softening(float total) const { return dtw_log2(total); }
};

// Distances and softenings can cancel, which leaves the roundings of R large beside a result. So for doubles R is not
// scaled, and is rounded exactly where the reference rounds it.
template <> struct Softmin<double> {
    static constexpr double scale = 1;
    double gamma, inverse;
    explicit Softmin(double gamma) : gamma(gamma), inverse(1 / gamma) {}
    double odds(double gap) const { return exp(gap * inverse); }
    double softening(double total) const { return dtw_unfused_product(gamma, log(total)); }
};

// Lines of 36 keep 16-byte reads of 32 lines free of bank conflicts, and reads along an anti-diagonal too.
using Plane = Real[SIDE][SIDE + 4];
struct __align__(16) Four { Real at[4]; };
inline Four four_from(const Real& first) { return reinterpret_cast<const Four&>(first); }

struct Edges { double bottom[SIDE], right[SIDE]; };  // all that is stored of a tile

// What both kernels take first. `reach` is the band in tiles, `width` the most tiles in a row, and `slots` the most in
// an anti-diagonal. `counters` starts as zeros: the next ticket, and then each tile's stage.
#define PAIRS                                                                                                     \
    const Real *x, const Real *y, const int64 *x_lengths, const int64 *y_lengths, int64 batch, int64 x_steps,     \
        int64 y_steps, int64 channels, int64 band, int64 reach, int64 width, int64 slots, double gamma,           \
        Edges *edges, uint32 *counters
#define OF_PAIRS \
    x, y, x_lengths, y_lengths, batch, x_steps, y_steps, channels, band, reach, width, slots, gamma, edges, counters

struct Tile {
    const Real *xs, *ys;  // from the tile's first steps on
    Edges* edges;
    uint32* stages;
    Softmin<Real> softmin;
    int64 pair, channels, x_start, y_start;
    int row, column, n, m, rows, columns, band, reach, width;

    // Tiles are dealt out by anti-diagonals, as blocks start. So a block only ever waits for one that is running.
    Tile(bool backwards, PAIRS) : softmin(gamma), channels(channels), band(band), reach(reach), width(width) {
        const uint32 drawn = __shfl_sync(ALL_LANES, threadIdx.x ? 0 : atomicAdd(counters, 1u), 0);
        const uint32 ticket = backwards ? gridDim.x - 1 - drawn : drawn, turn = ticket / uint32(slots);
        const int diagonal = turn / uint32(batch), last_column = (y_steps - 1) / SIDE;
        pair = turn % uint32(batch);
        row = max(max(0, diagonal - last_column), (diagonal - this->reach + 1) >> 1) + ticket % uint32(slots);
        column = diagonal - row;
        n = x_lengths ? min(max(x_lengths[pair], 0ll), x_steps) : x_steps;
        m = y_lengths ? min(max(y_lengths[pair], 0ll), y_steps) : y_steps;
        rows = min(SIDE, n - row * SIDE), columns = min(SIDE, m - column * SIDE);
        x_start = (pair * x_steps + row * SIDE) * channels, y_start = (pair * y_steps + column * SIDE) * channels;
        xs = x + x_start, ys = y + y_start;
        const int64 first = pair * ((x_steps + SIDE - 1) / SIDE) * width;
        this->edges = edges + first, stages = counters + 1 + first;
    }

    bool has_path() const { return n && m && abs(n - m) <= band; }
    bool is_last() const { return !exists(1, 0) && !exists(0, 1); }

    // Of the tile that lies `down` and `across` from this one.
    bool exists(int down, int across) const {
        const int r = row + down, c = column + across;
        return r >= 0 && c >= 0 && r * SIDE < n && c * SIDE < m && abs(r - c) <= reach;
    }
    int64 place(int down, int across) const {
        return int64(row + down) * width + column + across - max(0, row + down - reach);
    }

    // Whether the two neighbours before (side = -1) or after (side = 1) are at `stage`. If so, their stores are seen.
    bool have_reached(int side, uint32 stage) const {
        const int down = threadIdx.x ? 0 : side, across = side - down;
        const bool has = threadIdx.x > 1 || !exists(down, across) || dtw_acquire(stages + place(down, across)) >= stage;
        __syncwarp();
        return __all_sync(ALL_LANES, has);
    }
    void await(int side, uint32 stage) const { while (!have_reached(side, stage)) {} }
    void announce(uint32 stage) const {
        __syncwarp();
        if (!threadIdx.x) dtw_release(stages + place(0, 0), stage);
    }

    // plane[step][lane] gets channel `first` + lane of each step, or zero. Padding is never read.
    void fetch(Plane& plane, const Real* series, int steps, int64 first) const {
        const int count = first + threadIdx.x < channels ? steps : 0;
        const Real* from = series + first + threadIdx.x;
        EACH(step, SIDE) plane[step][threadIdx.x] = step < count ? __ldg(from) : 0, from += channels;
    }

    // Leaves |x_i - y_j|^2 in planes[0][j][i]. Differences are taken first, so a common offset costs no accuracy.
    void measure(Plane* planes) const {
        const int lane = threadIdx.x;
        Real sums[SIDE] = {};
        for (int64 first = 0; first < channels; first += SIDE) {
            fetch(planes[0], xs, rows, first), fetch(planes[1], ys, columns, first);
            __syncwarp();
            _Pragma("unroll 1") for (int c = 0; c < SIDE && first + c < channels; c += 8) {
                const Four mine[2] = {four_from(planes[0][lane][c]), four_from(planes[0][lane][c + 4])};
                EACH(j, SIDE) {
                    const Four theirs[2] = {four_from(planes[1][j][c]), four_from(planes[1][j][c + 4])};
                    Real part = 0;  // a running sum would round three times as far
                    EACH(k, 8) {
                        const Real difference = mine[k / 4].at[k % 4] - theirs[k / 4].at[k % 4];
                        part += difference * difference;
                    }
                    sums[j] += part;
                }
            }
            __syncwarp();
        }
        const int offset = (row - column) * SIDE + lane;
        EACH(j, SIDE) planes[0][j][lane] = lane < rows && abs(offset - j) <= band ? sums[j] : INFINITE;
    }

    // The wavefront: lane i runs i columns behind lane 0, and gets the cell above by a shuffle. Gives the last column.
    // With WEIGHS, planes[0..2][j][i] get the shares of the cell's paths that come from above, the left and between.
    template <bool WEIGHS> double sweep(Plane* planes, double* top) const {
        const int lane = threadIdx.x;
        top[lane] = exists(-1, 0) ? __ldcg(&edges[place(-1, 0)].bottom[lane]) : FAR;
        double left = exists(0, -1) ? __ldcg(&edges[place(0, -1)].right[lane]) : FAR;
        double corner = exists(-1, -1) ? __ldcg(&edges[place(-1, -1)].right[SIDE - 1]) : row || column ? FAR : 0;
        __syncwarp();
        _Pragma("unroll 2") for (int step = 0; step < columns + SIDE - 1; ++step) {
            const int j = (step - lane) & (SIDE - 1);
            const bool is_inside = uint32(step - lane) < uint32(columns);
            const double distance = softmin.scale * planes[0][j][lane], edge = lane ? 0 : top[j];
            const double passed = __shfl_up_sync(ALL_LANES, left, 1), above = lane ? passed : edge;
            const double nearer = left < corner ? left : corner, least = above < nearer ? above : nearer;
            const double paths[3] = {above, left, corner};
            Real odds[3];
            EACH(k, 3) odds[k] = softmin.odds(least - paths[k]);
            const Real total = odds[0] + odds[1] + odds[2];
            const double cost = least + (distance > FAR ? FAR : distance) - softmin.softening(total);
            corner = above, left = is_inside ? cost : left;
            if (WEIGHS) {
                Real share = 1 / total;
                share += share * (1 - total * share);  // the division's bias would grow along a path
                EACH(k, 3) if (is_inside) planes[k][j][lane] = odds[k] * share;
            } else if (is_inside && lane == SIDE - 1) {
                edges[place(0, 0)].bottom[j] = cost;
            }
        }
        return left;
    }
};
