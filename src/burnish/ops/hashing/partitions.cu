// Deduplication with every table in shared memory. Keys are single integers, and their hash is a bijection, so a hash
// stands for its key. Its top `bits` name the key's partition.
//
// A tile is TILE neighbouring keys. Its records are those keys less most repeats, sorted by partition:
//   hashes, origins, firsts  [tiles, TILE]: a record's hash, its key's place in the tile, and that key's first index
//   starts                   [tiles, partitions + 1]: where each partition's records begin in the tile
//   leaders                  [keys]: the place in the tile of an equal key that has a record
constexpr int HELD = 16;  // keys or slots for each thread
constexpr int TILE_THREADS = TILE / HELD, TABLE_THREADS = SLOTS / HELD;
constexpr uint32 NOBODY = ~0u;

// Which of 32 keys are first occurrences. `count` is how many, and after a running sum also counts all earlier ones.
struct __align__(8) Marks {
    uint32 bits, count;

    bool has(uint32 index) const { return bits >> index % 32 & 1; }
    uint32 rank(uint32 index) const { return count - __popc(bits >> index % 32); }
};

// SplitMix64's finalizer.
inline uint64 mixed(uint64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// A block makes one tile's records, and clears its `marks`. Those and `leaders` may be null.
//
// Without a filter, all copies of a frequent key would go to one block of `find_firsts`. So each key looks at the
// earliest that shares its cell, and is dropped if that is equal. Every tile maps keys to cells in its own way, so that
// no key is hidden behind another in many tiles.
extern "C" __global__ void __launch_bounds__(TILE_THREADS) sort_tiles(
    const Element* __restrict__ keys, int64 count, int64 bits, uint64* __restrict__ hashes, uint16* __restrict__ origins,
    uint16* __restrict__ starts, uint16* __restrict__ leaders, Marks* __restrict__ marks
) {
    constexpr int CELLS = TILE / 2;
    uint64* held = dynamic_shared<uint64>();
    uint32 *earliest = (uint32*)(held + TILE), *sizes = earliest + CELLS;
    uint16* sorted = (uint16*)earliest;  // once the filter is done with
    const uint32 first = blockIdx.x * TILE, length = min(uint32(count) - first, uint32(TILE)), partitions = 1 << bits;
    const uint32 salt = uint32(mixed(blockIdx.x + 1)) | 1;
    const auto cell = [&](uint64 hash) { return earliest + __umulhi(uint32(hash) * salt, CELLS); };
    const auto place = [](int k) { return k * TILE_THREADS + threadIdx.x; };

    Element loaded[HELD];
    EACH(k, HELD) loaded[k] = keys[first + min(place(k), length - 1)];
    EACH(k, CELLS / TILE_THREADS) earliest[place(k)] = NOBODY;
    for (uint32 i = threadIdx.x; i < partitions; i += TILE_THREADS) sizes[i] = 0;
    if (marks && threadIdx.x < TILE / 32) marks[first / 32 + threadIdx.x] = {0, 0};
    __syncthreads();
    EACH(k, HELD) {
        uint32* mine = cell(held[place(k)] = mixed(loaded[k]));
        if (place(k) < min(length, *mine)) atomicMin(mine, place(k));
    }
    __syncthreads();

    uint32 seats[HELD];  // the partition, over 16 bits for the record's turn in it
    EACH(k, HELD) {
        seats[k] = NOBODY;
        if (place(k) >= length) continue;
        const uint64 hash = held[place(k)];
        const uint32 other = *cell(hash), leader = held[other] == hash ? other : place(k);
        const uint32 partition = uint32(hash >> 32) >> (32 - bits);
        if (leader == place(k)) seats[k] = partition << 16 | atomicAdd(sizes + partition, 1u);
        if (leaders) leaders[first + place(k)] = leader;
    }
    __syncthreads();

    const uint32 owned = (partitions + TILE_THREADS - 1) / TILE_THREADS;
    const uint32 from = threadIdx.x * owned, to = min(from + owned, partitions);
    uint32 sum = 0, records;
    for (uint32 i = from; i < to; ++i) sum += sizes[i];
    sum = sum_before(sum, records);
    for (uint32 i = from; i < to; ++i) sum += sizes[i], sizes[i] = sum - sizes[i];
    __syncthreads();
    for (uint32 i = threadIdx.x; i <= partitions; i += TILE_THREADS)
        starts[blockIdx.x * (partitions + 1) + i] = i < partitions ? sizes[i] : records;
    EACH(k, HELD) if (seats[k] != NOBODY) sorted[sizes[seats[k] >> 16] + (seats[k] & 0xffff)] = place(k);
    __syncthreads();
    EACH(k, HELD) if (place(k) < records) {
        const uint32 origin = sorted[place(k)];
        hashes[first + place(k)] = held[origin], origins[first + place(k)] = origin;
    }
}

// Double hashing. At half load, a search runs out of probes once in 2^64.
struct Probe {
    static constexpr int MOST = 64;
    uint32 slot, step;

    Probe(uint64 hash) : slot(uint32(hash) % SLOTS), step(uint32(hash) / SLOTS | 1) {}
    void advance() { slot = (slot + step) % SLOTS; }
};

// A block finds the least index of each key in one partition. It adds those to `marks` and writes `firsts`, unless null.
//
// The table is half full at most, unless the keys were chosen to collide. If one finds no slot, the range of hashes is
// halved and each half has the table to itself. That ends, since a range of one hash has one key.
extern "C" __global__ void __launch_bounds__(TABLE_THREADS, 1024 / TABLE_THREADS) find_firsts(
    const uint64* __restrict__ hashes, const uint16* __restrict__ origins, const uint16* __restrict__ starts,
    int64 tiles, int64 bits, Marks* marks, uint32* __restrict__ firsts
) {
    constexpr int AHEAD = 5;  // records whose loads are in flight together: a thread's eight or so take two rounds
    __shared__ bool overflows;
    uint64* table = dynamic_shared<uint64>();
    uint32* least = (uint32*)(table + SLOTS);
    const int all_bits = 64 - bits;
    uint64 low = uint64(blockIdx.x) << all_bits;
    const uint64 empty = ~low;  // no key is reserved: this hash lies in another partition
    int range_bits = all_bits;

    // Whole warps call visit(hash, the key's index, the record's index). The key's index is NOBODY for a lane without a
    // record in the range. A lane brings a tile's run.
    const auto each_record = [&](auto visit) {
        for (uint32 base = threadIdx.x / 32; base < tiles; base += TABLE_THREADS) {
            const uint32 tile = base + threadIdx.x % 32 * (TABLE_THREADS / 32);
            const uint16* run = starts + min(tile, uint32(tiles) - 1) * (gridDim.x + 1) + blockIdx.x;
            const Runs<32> runs(tile * TILE + run[0], tile < tiles ? run[1] - run[0] : 0);
            for (uint32 next = 0; next < runs.total; next += 32 * AHEAD) {
                uint64 hash[AHEAD];
                uint32 record[AHEAD], origin[AHEAD];
                EACH(k, AHEAD) {
                    const uint32 nth = min(next + 32 * k + threadIdx.x % 32, runs.total - 1);
                    record[k] = runs.place(nth, runs.owner(nth));
                    hash[k] = hashes[record[k]], origin[k] = origins[record[k]];
                }
                EACH(k, AHEAD) {
                    const bool counts = (next + 32 * k + threadIdx.x % 32 < runs.total) & !((hash[k] ^ low) >> range_bits);
                    visit(hash[k], (record[k] / TILE * TILE + origin[k]) | (counts ? 0 : NOBODY), record[k]);
                }
            }
        }
    };

    while (true) {
        EACH(k, HELD) table[k * TABLE_THREADS + threadIdx.x] = empty, least[k * TABLE_THREADS + threadIdx.x] = NOBODY;
        if (threadIdx.x == 0) overflows = false;
        __syncthreads();
        each_record([&](uint64 hash, uint32 index, uint32) {
            Probe probe(hash);
            int left = Probe::MOST;
            if (index != NOBODY) _Pragma("unroll 1") for (; left; --left, probe.advance())
                if (const uint64 old = atomicCAS(table + probe.slot, empty, hash); old == empty || old == hash) break;
            __syncwarp();  // or lanes that probed for different times would each take their own turn below
            if (!left) overflows = true;
            if (index != NOBODY) atomicMin(least + probe.slot, index);
        });
        __syncthreads();
        if (overflows) {
            --range_bits;
        } else {
            if (marks) EACH(k, HELD) {
                const uint32 index = least[k * TABLE_THREADS + threadIdx.x];  // one addition sets its bit and counts it
                if (index != NOBODY) atomicAdd((uint64*)marks + index / 32, 1ull << 32 | 1u << index % 32);
            }
            if (firsts) each_record([&](uint64 hash, uint32 index, uint32 record) {
                Probe probe(hash);
                if (index != NOBODY) while (table[probe.slot] != hash) probe.advance();
                __syncwarp();
                if (index != NOBODY) firsts[record] = least[probe.slot];
            });
            low += 1ull << range_bits;
            while (range_bits < all_bits && !(low >> range_bits & 1)) ++range_bits;
            if (range_bits == all_bits) return;
        }
        __syncthreads();
    }
}

// Gives each key of a tile the index of its first occurrence or, with `marks`, that one's rank among the marked.
extern "C" __global__ void __launch_bounds__(TILE_THREADS) number_keys(
    const uint32* __restrict__ firsts, const uint16* __restrict__ origins, const uint16* __restrict__ starts,
    const uint16* __restrict__ leaders, const Marks* __restrict__ marks, int64 count, int64 bits, int64* __restrict__ out
) {
    uint32* numbers = dynamic_shared<uint32>();
    const uint32 first = blockIdx.x * TILE, records = starts[(blockIdx.x + 1) * ((1 << bits) + 1) - 1];
    uint32 number[HELD], origin[HELD];
    EACH(k, HELD) {
        const uint32 record = first + min(k * TILE_THREADS + threadIdx.x, records - 1);
        number[k] = firsts[record], origin[k] = origins[record];
    }
    if (marks) EACH(k, HELD) number[k] = Marks(marks[number[k] / 32]).rank(number[k]);
    EACH(k, HELD) if (k * TILE_THREADS + threadIdx.x < records) numbers[origin[k]] = number[k];
    EACH(k, HELD) origin[k] = leaders[min(first + k * TILE_THREADS + threadIdx.x, uint32(count) - 1)];
    __syncthreads();
    EACH(k, HELD) if (const uint32 index = first + k * TILE_THREADS + threadIdx.x; index < count) out[index] = numbers[origin[k]];
}

// Copies the marked keys, in order. A block takes an eighth of a tile, and reads no key that is not marked.
// Asking for only four blocks leaves the assembler the registers to start all loads at once.
extern "C" __global__ void __launch_bounds__(TILE_THREADS / 4, 4) copy_marked(
    const Element* __restrict__ keys, const Marks* __restrict__ marks, Element* __restrict__ found
) {
    constexpr int AHEAD = HELD / 2;
    const auto index = [](int k) { return (blockIdx.x * AHEAD + k) * (TILE_THREADS / 4) + threadIdx.x; };
    Marks mine[AHEAD];
    Element key[AHEAD];
    EACH(k, AHEAD) mine[k] = marks[index(k) / 32];
    EACH(k, AHEAD) key[k] = mine[k].has(index(k)) ? keys[index(k)] : Element(0);
    EACH(k, AHEAD) if (mine[k].has(index(k))) found[mine[k].rank(index(k))] = key[k];
}
