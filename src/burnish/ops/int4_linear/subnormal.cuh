// The lowest eight bits of an fp16 or a bf16 whose other bits are zero count multiples of the least subnormal number.
// So a code anywhere in that byte is a number once it is masked, and one exact FMA scales and offsets two of them.

// Decoded codes count multiples of 1 / UNITS: the least subnormal number times the largest power of two.
constexpr float UNITS = BRAIN ? 64 : 512;

// Twice the number that takes a code at bit `place` to multiples of 1 / UNITS.
inline constexpr uint32 twice_unit_at(int place) { return (BRAIN ? 254 - place << 7 : 30 - place << 10) * 0x10001u; }
