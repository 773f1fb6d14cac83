// One thread's share of a signature: the words that start with its stem, go on with one of ROWS letters and end with
// one of COLUMNS letters. It keeps its own copy of their prefixes, so threads exchange nothing while they walk.
// A chosen word is a tile of 1 x 1.
//
// Constants: Real, CHANNELS, DEPTH, ROWS (which divides CHANNELS), COLUMNS, CHOSEN.

constexpr int LANES = 32;
constexpr int LEVELS = DEPTH < 2 ? 2 : DEPTH, STEM = LEVELS - 2;

// A letter whose increments are zero. A word that is too short is filled with it on the left, and the prefixes that
// hold nothing else start at one and stay there, as the empty word does.
constexpr int BLANK = CHANNELS;

constexpr int ROW_TILES = DEPTH == 1 ? 1 : CHANNELS / ROWS, COLUMN_TILES = (CHANNELS + COLUMNS - 1) / COLUMNS;
constexpr bool ALL_COLUMNS = !CHOSEN && COLUMN_TILES == 1, ALL_ROWS = ALL_COLUMNS && DEPTH > 1 && ROW_TILES == 1;

// Where the words of a length start in a truncated signature.
inline int64 level_start(int length) {
    int64 start = 0;
    EACH(level, LEVELS) if (level + 1 < length) start = (start + 1) * CHANNELS;
    return start;
}

struct Tile {
    int stem[STEM + 1];  // from 1 on, as the prefixes are
    int row, column;     // the first of each
    int64 index;         // of the chosen word, or of the stem among the words of its length
    bool is_real;        // false for a lane beyond the last tile, whose stem is blank and whose results are dropped

    Tile(int64 number, int64 tiles, const int64* words) : is_real(number < tiles) {
        if (CHOSEN) spell(number, words); else count(number);
    }

    void spell(int64 number, const int64* words) {
        const int64* word = words + number * DEPTH;
        int length = 0;
        while (is_real && length < DEPTH && uint64(word[length]) < CHANNELS) ++length;
        const auto letter = [&](int place) { return place + length > LEVELS ? int(word[place + length - LEVELS - 1]) : BLANK; };
        EACH(j, STEM) stem[j + 1] = letter(j + 1);
        row = letter(LEVELS - 1), column = letter(LEVELS), index = number;
    }

    void count(uint32 number) {
        column = number % COLUMN_TILES * COLUMNS, number /= COLUMN_TILES;
        row = DEPTH == 1 ? BLANK : number % ROW_TILES * ROWS, index = number /= ROW_TILES;
        EACH(j, STEM) stem[STEM - j] = is_real ? number % CHANNELS : BLANK, number /= CHANNELS;
    }

    // Places in the output, or -1. Of the threads that share a prefix, the first owns it.
    int64 place_of_prefix(int length) const {
        uint32 below = 1;
        EACH(j, STEM) if (j >= length) below *= CHANNELS;
        const bool owns = !CHOSEN && is_real && !row && !column && uint32(index) % below == 0;
        return owns ? level_start(length) + uint32(index) / below : -1;
    }

    int64 place_of_row(int r) const {
        const bool owns = !CHOSEN && DEPTH > 1 && is_real && !column;
        return owns ? level_start(DEPTH - 1) + index * CHANNELS + row + r : -1;
    }

    int64 place_of_word(int r, int c) const {
        if (CHOSEN) return is_real ? index : -1;
        const int64 parent = DEPTH == 1 ? 0 : index * CHANNELS + row + r;
        return is_real && column + c < CHANNELS ? level_start(DEPTH) + parent * CHANNELS + column + c : -1;
    }
};

// One step's increments at a tile's letters, or their gradients.
struct Move {
    Real stem[STEM + 1], rows[ROWS], columns[COLUMNS];

    // Where every thread wants every letter, the offsets are constants and the loads are 128-bit broadcasts.
    static Move read(const Real* step, const Tile& tile) {
        Move move;
        EACH(j, STEM) move.stem[j + 1] = step[tile.stem[j + 1]];
        EACH(r, ROWS) move.rows[r] = step[(ALL_ROWS ? 0 : tile.row) + r];
        EACH(c, COLUMNS) move.columns[c] = step[(ALL_COLUMNS ? 0 : tile.column) + c];
        return move;
    }
};

// The coefficients of all but a tile's longest words, or their gradients.
struct Prefixes {
    Real stem[STEM + 1], rows[ROWS];

    static Prefixes at_start(const Tile& tile) {
        Prefixes start;
        EACH(j, STEM) start.stem[j + 1] = tile.stem[j + 1] == BLANK;
        EACH(r, ROWS) start.rows[r] = tile.row == BLANK;
        return start;
    }

    // Horner's rule for a word of `level` letters, through the first `letters` of them, along SIGN times the move.
    template <int SIGN = 1> Real horner(const Move& move, int level, int letters) const {
        Real sum = 1;
        EACH(j, STEM) if (j < letters) sum = fma(sum, move.stem[j + 1] * (Real(SIGN) / (level - j)), stem[j + 1]);
        return sum;
    }

    // Multiplies by exp(SIGN * move), so a SIGN of -1 takes a step back.
    template <int SIGN> void advance(const Move& move) {
        const Real parent = SIGN * horner<SIGN>(move, LEVELS - 1, STEM);
        EACH(r, ROWS) rows[r] = fma(parent, move.rows[r], rows[r]);
        EACH(j, STEM) stem[STEM - j] = horner<SIGN>(move, STEM - j, STEM - j);
    }

    // The transpose of `horner`: adds what `grad`, that of its result, means for the move and for shorter prefixes.
    void differentiate(const Move& move, int level, int letters, Real grad, Move& moved, Prefixes& grads) const {
        EACH(back, STEM) if (const int j = STEM - back; j <= letters) {
            if (j < level) grads.stem[j] += grad;
            grad *= Real(1) / (level - j + 1);
            moved.stem[j] = fma(grad, horner(move, level, j - 1), moved.stem[j]);
            grad *= move.stem[j];
        }
    }
};

// Takes all of a tile's words from before a step to after it.
inline void step_on(const Move& move, Real (&longest)[ROWS][COLUMNS], Prefixes& prefixes) {
    const Real half = prefixes.horner(move, LEVELS, STEM) / 2;
    EACH(r, ROWS) {
        const Real parent = fma(half, move.rows[r], prefixes.rows[r]);
        EACH(c, COLUMNS) longest[r][c] = fma(parent, move.columns[c], longest[r][c]);
    }
    prefixes.advance<1>(move);
}

// Takes the prefixes and their gradients from after a step to before it, and gives the step's gradient.
inline Move step_back(const Move& move, const Real (&longest_grads)[ROWS][COLUMNS], Prefixes& prefixes, Prefixes& grads) {
    prefixes.advance<-1>(move);
    const Real half = prefixes.horner(move, LEVELS, STEM) / 2, whole = prefixes.horner(move, LEVELS - 1, STEM);
    Move moved = {};
    Real half_grad = 0, whole_grad = 0;
    EACH(r, ROWS) {
        const Real parent = fma(half, move.rows[r], prefixes.rows[r]);
        Real parent_grad = 0;
        EACH(c, COLUMNS) {
            parent_grad = fma(longest_grads[r][c], move.columns[c], parent_grad);
            moved.columns[c] = fma(longest_grads[r][c], parent, moved.columns[c]);
        }
        moved.rows[r] = fma(parent_grad, half, grads.rows[r] * whole);
        half_grad = fma(parent_grad, move.rows[r], half_grad);
        whole_grad = fma(grads.rows[r], move.rows[r], whole_grad);
        grads.rows[r] += parent_grad;
    }
    // Shortest first, since a level changes the gradients of those below it.
    EACH(j, STEM) prefixes.differentiate(move, j + 1, j + 1, grads.stem[j + 1], moved, grads);
    prefixes.differentiate(move, LEVELS - 1, STEM, whole_grad, moved, grads);
    prefixes.differentiate(move, LEVELS, STEM, half_grad / 2, moved, grads);
    return moved;
}

// Writes a step's gradient by letter, STRIDE apart, to memory that is this thread's own.
template <int STRIDE> void share(Real* mine, const Move& moved, const Tile& tile) {
    if (ALL_COLUMNS) {
        EACH(c, COLUMNS) mine[c * STRIDE] = ALL_ROWS ? moved.columns[c] + moved.rows[c % ROWS] : moved.columns[c];
    } else {
        for (int letter = 0; letter < CHANNELS; ++letter) mine[letter * STRIDE] = 0;
        EACH(c, COLUMNS) mine[(tile.column + c) * STRIDE] = moved.columns[c];
    }
    if (!ALL_ROWS) EACH(r, ROWS) mine[(tile.row + r) * STRIDE] += moved.rows[r];
    EACH(j, STEM) mine[tile.stem[j + 1] * STRIDE] += moved.stem[j + 1];
}

// The points and tiles that a block takes. Bounds that come from tensors are cut to the path.
struct Stretch {
    int64 output_row, first_tile, first_value, steps;

    // The parts of a path are its windows times the blocks of a window. A launch takes `parts` of each path.
    Stretch(
        const int64* windows, const int64* lengths, int64 points, int64 window_count, int64 tiles, int block_tiles,
        int64 first_part, int64 parts
    ) {
        const int64 blocks = (tiles + block_tiles - 1) / block_tiles;
        const int64 path = blockIdx.x / uint32(parts), part = first_part + blockIdx.x % uint32(parts);
        const int64 window = uint32(part) / uint32(blocks);
        const int64 length = lengths ? max(0ll, min(lengths[path], points)) : points;
        const int64 start = windows ? max(0ll, min(windows[2 * window], length)) : 0;
        const int64 end = windows ? max(0ll, min(windows[2 * window + 1], length)) : length;
        output_row = path * window_count + window, first_tile = (part - window * blocks) * block_tiles;
        first_value = (path * points + start) * CHANNELS, steps = max(0ll, end - start - 1);
    }
};
