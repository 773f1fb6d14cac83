// Counts the blocks that have finished a tile, in memory that nobody cleared, since clearing would take a launch.
// The count is valid under a 56-bit mark. The first block to find none sets it, and the last to arrive removes it.
struct Arrivals {
    static constexpr uint64 MARK = 0xff9e3779b97f4a00;
    uint64* word;

    uint64 peek() const { return atomicOr(word, 0ull); }

    void open(uint64 seen) const {
        if (seen >> 8 != MARK >> 8) atomicCAS(word, seen, MARK);
    }

    bool is_last_of(int blocks) const {
        const bool is_last = atomicAdd(word, 1ull) == MARK + blocks - 1;
        if (is_last) *word = 0;
        return is_last;
    }
};
