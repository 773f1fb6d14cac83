// How much of a tile that starts at `first` exists.
template <int SIZE, int TILE> inline int extent(int first) { return SIZE % TILE ? min(SIZE - first, TILE) : TILE; }

// In shared memory. SWIZZLE permutes each row's 16-byte pieces, so that what a warp reads lies in different banks.
template <int ROWS, int BYTES, int (*SWIZZLE)(int)> struct Tile {
    static int at(int row, int byte) { return (row * BYTES + byte) ^ SWIZZLE(row) << 4; }

    // at(row + rows, byte + bytes) from at(row, byte), where neither sum carries. Most of it becomes an immediate.
    static int moved(int from, int rows, int bytes) { return (from ^ at(rows, bytes) % 128) + at(rows, bytes) / 128 * 128; }

    // A thread's share of a copy that THREADS neighbours make.
    template <int THREADS, int64 SOURCE_PITCH> struct Copy {
        static constexpr int PIECES = BYTES / 16, AT_ONCE = THREADS / PIECES;
        const int row = threadIdx.x / PIECES % AT_ONCE, byte = threadIdx.x % PIECES * 16;

        uint32 target() const { return at(row, byte); }
        int64 source() const { return row * SOURCE_PITCH + byte; }

        // What lies beyond `rows` or `bytes` keeps its old bits. It is either skipped or reaches no stored output.
        void start(uint32 tile, uint32 target, const uint8* source, int rows, int bytes) const {
            EACH(i, (ROWS + AT_ONCE - 1) / AT_ONCE) if (byte < bytes && row + i * AT_ONCE < rows)
                four_bit::copy_16_bytes(tile + moved(target, i * AT_ONCE, 0), source + i * AT_ONCE * SOURCE_PITCH);
        }
    };

    template <int THREADS, int64 SOURCE_PITCH> static void copy(uint32 to, const uint8* from, int rows, int bytes) {
        const Copy<THREADS, SOURCE_PITCH> own;
        own.start(to, own.target(), from + own.source(), rows, bytes);
    }
};
