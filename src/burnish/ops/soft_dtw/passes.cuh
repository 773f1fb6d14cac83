// The forward stores the tiles' edges. The backward computes each tile again from those.

constexpr int RESIDENT = 48 / sizeof(Real);  // blocks on a processor: without it, addresses would fill 255 registers

// A tile's distances do not depend on its neighbours, so they are ready by the time that the wavefront arrives.
extern "C" __global__ void __launch_bounds__(SIDE, RESIDENT) soft_dtw_forward(PAIRS, Real* results) {
    __shared__ __align__(16) Plane planes[2];
    __shared__ double top[SIDE];
    const Tile tile(false, OF_PAIRS);
    if (!tile.has_path() && !tile.row && !tile.column) results[tile.pair] = tile.n || tile.m ? INFINITE : 0;
    if (!tile.has_path() || !tile.exists(0, 0)) return;
    tile.measure(planes);
    tile.await(-1, 1);
    const double cost = tile.sweep<false>(planes, top);
    tile.edges[tile.place(0, 0)].right[threadIdx.x] = cost;
    tile.announce(1);
    if (tile.is_last() && threadIdx.x == tile.rows - 1) results[tile.pair] = cost >= FAR ? INFINITE : cost / tile.softmin.scale;
}

// E[i, j] is the probability that the path visits a cell. It flows back from the last cell in the forward's shares, so
// it stays within [0, 1] at any gamma. Between tiles it passes through one of these a step, at first zero.
struct Flow { Real up, left, slant; };  // `up` belongs to a column, and the others to a row

// The stages of a tile: its flow is out, then it has added each group of 32 channels to the gradients.
constexpr uint32 FLOWED = 1, FINISHED = ~0u;

// The wavefront in reverse. It replaces the shares in planes[0] by E.
inline void flow_back(const Tile& tile, Plane* planes, Real* below, Flow in, Flow* of_rows, Flow* of_columns) {
    const int lane = threadIdx.x;
    below[lane] = in.up;
    __syncwarp();
    Flow out = in;
    _Pragma("unroll 2") for (int step = tile.columns + SIDE - 2; step >= 0; --step) {
        const int j = (step - lane) & (SIDE - 1);
        const Flow share = {planes[0][j][lane], planes[1][j][lane], planes[2][j][lane]};
        const Real edge = below[j], passed = __shfl_down_sync(ALL_LANES, out.up, 1);
        const Real visits = out.left + (lane == SIDE - 1 ? edge : passed);
        if (uint32(step - lane) < uint32(tile.columns)) {
            out = {visits * share.up + out.slant, visits * share.left, visits * share.slant};
            planes[0][j][lane] = visits;
            if (!lane) of_columns[j].up = out.up;
        }
    }
    of_rows[lane].left = out.left, of_rows[lane].slant = out.slant;
}

// Adds factor * E[i, j] (x_i - y_j) to dx_i, and takes it from dy_j. Here a lane has a channel.
// Each tile adds after its neighbours have, which fixes the order of every sum.
inline void add_gradients(const Tile& tile, Plane* planes, Real factor, Real* dx, Real* dy) {
    const int lane = threadIdx.x;
    for (int64 first = 0; first < tile.channels; first += SIDE) {
        Real xs[SIDE], dxs[SIDE] = {};
        tile.fetch(planes[1], tile.ys, tile.columns, first), tile.fetch(planes[2], tile.xs, tile.rows, first);
        EACH(i, SIDE) xs[i] = planes[2][i][lane];
        _Pragma("unroll 1") for (int j = 0; j < tile.columns; ++j) {
            const Real theirs = planes[1][j][lane];
            Real sums[4] = {};
            EACH(group, SIDE / 4) {
                const Four visits = four_from(planes[0][j][4 * group]);
                EACH(k, 4) {
                    const Real difference = xs[4 * group + k] - theirs;
                    dxs[4 * group + k] += visits.at[k] * difference, sums[k] -= visits.at[k] * difference;
                }
            }
            planes[1][j][lane] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
        EACH(i, SIDE) planes[2][i][lane] = dxs[i];
        const auto add = [&](Real* to, const Plane& plane, int steps) {
            for (int step = 0; step < steps; ++step, to += tile.channels) atomicAdd(to, factor * plane[step][lane]);
        };
        const uint32 stage = FLOWED + 1 + first / SIDE;
        tile.await(1, stage);
        if (first + lane < tile.channels) {
            add(dx + first + lane, planes[2], tile.rows);
            add(dy + first + lane, planes[1], tile.columns);
        }
        tile.announce(first + SIDE < tile.channels ? stage : FINISHED);
    }
}

// `flows` is [batch, flow_steps], and `dx` and `dy` start as zeros.
extern "C" __global__ void __launch_bounds__(SIDE, RESIDENT) soft_dtw_backward(
    PAIRS, const Real* grads, Flow* flows, int64 flow_steps, Real* dx, Real* dy
) {
    __shared__ __align__(16) Plane planes[3];
    __shared__ double top[SIDE];
    __shared__ Real below[SIDE];
    const Tile tile(true, OF_PAIRS);
    if (!tile.has_path() || !tile.exists(0, 0)) return;
    const int lane = threadIdx.x;
    Flow* const of_rows = flows + tile.pair * flow_steps + tile.row * SIDE;
    Flow* const of_columns = flows + tile.pair * flow_steps + tile.column * SIDE;
    const auto inflow = [&] {
        return Flow{__ldcg(&of_columns[lane].up), __ldcg(&of_rows[lane].left), __ldcg(&of_rows[lane].slant)};
    };
    const auto is_dry = [](Flow in) { return __all_sync(ALL_LANES, in.up == 0 && in.left == 0 && in.slant == 0); };

    // Far from the best path E underflows. A tile that cannot know that yet computes its shares while it would wait.
    if (tile.is_last() || !tile.have_reached(1, FLOWED) || !is_dry(inflow())) {
        tile.measure(planes);
        const double cost = tile.sweep<true>(planes, top);
        tile.await(1, FLOWED);
        Flow in = inflow();
        if (tile.is_last() && lane == tile.rows - 1) in.left = !(cost >= FAR);
        if (!is_dry(in)) {
            flow_back(tile, planes, below, in, of_rows, of_columns);
            tile.announce(FLOWED);
            return add_gradients(tile, planes, 2 * grads[tile.pair], dx + tile.x_start, dy + tile.y_start);
        }
    }
    tile.announce(FLOWED);
    tile.await(1, FINISHED);
    tile.announce(FINISHED);
}
