// Point i belongs to group i % groups. `bounds` [tiles * rows, groups] holds, for a run of tiles of queries, a number
// that no distance from the query to a member of the group is below. Tiles are counted through the whole batch.

// Instructions: brings a line to the L2 cache. With few queries, too few warps wait at once to hide memory's latency.
inline void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(at))); }
// End of the instructions.

template <class Element, int COUNT> struct __align__(COUNT * sizeof(Element)) Pack { Element at[COUNT]; };
using Four = Pack<Wide, 4>;
using Piece = Pack<Real, VECTOR>;

constexpr int PIECES = DEPTH / VECTOR, WARPS = POOL > 512 ? 1 : 4;
constexpr int AHEAD = 4;  // turns by which a prefetch leads

inline float least_of(float a, float b) { return fminf(a, b); }  // both pass over a NaN
inline double least_of(double a, double b) { return fmin(a, b); }

// Bounds from the differences themselves. The operands are transposed and padded: [batch, DEPTH, whole tiles] and
// [batch, DEPTH, members * groups]. A block takes 64 queries and 128 groups, and a thread 8 and 4 of them.
extern "C" __global__ void __launch_bounds__(256) bound_by_differences(
    const Wide* __restrict__ queries, const Wide* __restrict__ points, const int* lengths, Wide* __restrict__ bounds,
    int64 first_tile, int64 tiles, int64 sample_tiles, int64 groups, int64 members, int64 count
) {
    const int64 tile = blockIdx.x % uint32(tiles), sample = (first_tile + tile) / sample_tiles;
    const int row = threadIdx.x / 32 * 8, column = blockIdx.x / uint32(tiles) * 128 + 4 * lane();
    const int64 query_pitch = 64 * sample_tiles, point_pitch = members * groups;
    const int length = lengths ? lengths[sample] : count;
    queries += sample * DEPTH * query_pitch + (first_tile + tile - sample * sample_tiles) * 64 + row;
    points += sample * DEPTH * point_pitch;

    Wide least[8][4];
    EACH(i, 8) EACH(j, 4) least[i][j] = INFINITE;
    for (int point = column; point < length; point += groups) {
        Wide sums[8][4];
        EACH(i, 8) EACH(j, 4) sums[i][j] = point + j < length ? 0 : INFINITE;
        _Pragma("unroll 4") for (int d = 0; d < DEPTH; ++d) {
            const Four* column_of_queries = (const Four*)(queries + d * query_pitch);
            const Four q[2] = {column_of_queries[0], column_of_queries[1]}, p = *(const Four*)(points + d * point_pitch + point);
            EACH(i, 8) EACH(j, 4) {
                const Wide difference = q[i / 4].at[i % 4] - p.at[j];
                sums[i][j] += difference * difference;
            }
        }
        EACH(i, 8) EACH(j, 4) least[i][j] = least_of(least[i][j], sums[i][j]);
    }

    // `select_nearest` sums in another order. Its sum may be finite where this one overflows.
    constexpr bool IS_DOUBLE = sizeof(Wide) == 8;
    constexpr Wide SHRINK = 1 - (DEPTH + 2) * (IS_DOUBLE ? 0x1p-51 : 0x1p-22);
    constexpr Wide TINY = IS_DOUBLE ? 0x1p-1000 : 0x1p-120, LARGE = IS_DOUBLE ? 0x1p1023 : 0x1p127;
    EACH(i, 8) {
        Four found;
        EACH(j, 4) {
            const Wide lowered = least_of(least[i][j], LARGE) * SHRINK - TINY;
            found.at[j] = lowered > 0 ? sqrt(lowered) : 0;
        }
        *(Four*)(bounds + (tile * 64 + row + i) * groups + column) = found;
    }
}

// The distance that is ranked and returned. LANES lanes share a point, and each gets the result.
inline Wide distance_between(const Piece* __restrict__ query, const Piece* __restrict__ point) {
    Wide sums[VECTOR] = {};
    _Pragma("unroll 4") for (int first = 0; first < PIECES; first += LANES) {
        const int piece = first + lane() % LANES;
        if (PIECES % LANES && piece >= PIECES) break;
        const Piece q = query[piece], p = point[piece];
        EACH(i, VECTOR) {
            const Wide difference = Wide(q.at[i]) - Wide(p.at[i]);
            sums[i] = fma(difference, difference, sums[i]);
        }
    }
    Wide sum = sums[0];
    EACH(i, VECTOR - 1) sum += sums[i + 1];
    EACH(bit, 5) if (1 << bit < LANES) sum += __shfl_xor_sync(ALL_LANES, sum, 1 << bit);
    return sqrt(sum);
}

// Visits a query's groups, one a lane. Most runs of 128 have none that `matters`, and cost a load and a vote.
template <class Test, class Visit> inline void scan(const Four* bounds, uint32 groups, Test matters, Visit visit) {
    _Pragma("unroll 1") for (uint32 group = 4 * lane(); group < groups; group += 128) {
        Four found = bounds[group / 4];
        if (group + 128 * AHEAD < groups) prefetch_line(bounds + group / 4 + 32 * AHEAD);
        bool any = false;
        EACH(j, 4) any |= matters(Entry::of(found.at[j], group + j));
        if (!__any_sync(ALL_LANES, any)) continue;
        _Pragma("unroll 1") for (int j = 0; j < 4; ++j) {  // a visit may sort, which is too much code to repeat
            visit(Entry::of(found.at[0], group + j));
            EACH(i, 3) found.at[i] = found.at[i + 1];
        }
    }
}

// A warp takes a query. It measures the members of the k groups with the least bounds, and then those of any other
// group whose bound does not rule it out. Without bounds, all points are one group.
extern "C" __global__ void __launch_bounds__(32 * WARPS) select_nearest(
    const Piece* __restrict__ queries, const Piece* __restrict__ points, const int* lengths, const Four* __restrict__ bounds,
    Real* distances, int64* indices, int64 first_tile, int64 sample_tiles, int64 rows, int64 query_count, int64 count,
    int64 groups, int64 k
) {
    __shared__ Entry entries[WARPS][POOL];
    __shared__ uint32 lists[WARPS][POOL == 1 ? 32 : POOL / 2];
    const int warp = threadIdx.x / 32;
    const int64 row = int64(blockIdx.x) * WARPS + warp, sample = (first_tile * rows + row) / (sample_tiles * rows);
    const int64 within = first_tile * rows + row - sample * sample_tiles * rows, query = sample * query_count + within;
    if (within >= query_count) return;
    const uint32 length = lengths ? lengths[sample] : count, stride = groups, members = (length + stride - 1) / stride;
    queries += query * PIECES, points += sample * count * PIECES;

    uint32* const list = lists[warp];
    Pool nearest{entries[warp], int(k)};
    const auto measure = [&](uint32 listed) {
        __syncwarp();
        _Pragma("unroll 1") for (uint32 first = 0; first < listed * members; first += 32 / LANES) {
            const auto point_of = [&](uint32 turn) { return list[turn % listed] + turn / listed * stride; };
            const uint32 point = point_of(first + lane() / LANES);
            if constexpr (LANES == 32)  // a turn then measures one point
                if (const uint32 later = point_of(first + AHEAD); later < length)
                    for (int piece = lane(); piece < PIECES; piece += 32) prefetch_line(points + int64(later) * PIECES + piece);
            const Wide distance = distance_between(queries, points + int64(point < length ? point : 0) * PIECES);
            nearest.offer(point < length && lane() % LANES == 0 ? Entry::of(distance, point) : Entry::absent());
        }
        __syncwarp();
    };

    if (bounds) {
        bounds += row * groups / 4;
        Pool likeliest{entries[warp], int(k)};
        scan(bounds, stride, [&](Entry entry) { return entry < likeliest.worst; }, [&](Entry entry) { likeliest.offer(entry); });
        likeliest.settle();
        for (int place = lane(); place < k; place += 32) list[place] = likeliest.at(place).index;
        measure(k);
        nearest.settle();

        // A group's number is its lowest index, so its entry is below that of each member, ties included.
        const auto is_open = [&](Entry entry) { return likeliest.worst < entry && entry < nearest.worst; };
        scan(bounds, stride, is_open, [&](Entry entry) {
            const uint32 open = __ballot_sync(ALL_LANES, is_open(entry));
            if (is_open(entry)) list[lanes_before(open)] = entry.index;
            if (open) measure(__popc(open));
        });
    } else {
        if (lane() == 0) list[0] = 0;
        measure(1);
    }

    nearest.settle();
    for (int place = lane(); place < k; place += 32) {
        const Entry entry = nearest.at(place);
        distances[query * k + place] = Real(entry.distance());
        indices[query * k + place] = int(entry.index);
    }
}
