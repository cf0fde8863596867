/* Each float type as 32-bit words and as arithmetic, and the guess from two bases. */

/* Calls `function` with a constant kind, so that each type gets a loop of its own. */
#define BY_KIND(kind, function, ...)                                                               \
    switch (kind) {                                                                                \
    case E4:                                                                                       \
        function(E4, __VA_ARGS__);                                                                 \
        break;                                                                                     \
    case E5:                                                                                       \
        function(E5, __VA_ARGS__);                                                                 \
        break;                                                                                     \
    case F16:                                                                                      \
        function(F16, __VA_ARGS__);                                                                \
        break;                                                                                     \
    case BF16:                                                                                     \
        function(BF16, __VA_ARGS__);                                                               \
        break;                                                                                     \
    default:                                                                                       \
        function(F32, __VA_ARGS__);                                                                \
    }

/* An element's side is twice its guess's exponent, or ZERO_GUESS; the encoder adds FLIPPED.
   MOVED and DOWN tell of its step before. */
enum { FLIPPED = 1, EXPONENT = 0xFFE, MOVED = 0x1000, DOWN = 0x2000, ZERO_GUESS = 0x4000 };

/* A way to code a chunk. */
typedef struct {
    int bases, is_bounded;
    float factor;  /* with two bases */
    u32 reference; /* with none, and no bound */
    double step;
    int has_trend;
} Method;

/* Where the exponent starts, in an element's leading 32 bits. */
INLINE int exponent_at(int kind) {
    return kind == E4 ? 27 : kind == E5 || kind == F16 ? 26 : kind == F64 ? 20 : 23;
}

/* The leading 32 bits: a short type is padded with zeros. */
INLINE u32 load_word(int kind, const u8 *data, size_t i) {
    if (kind <= E5)
        return (u32)data[i] << 24;
    return kind <= BF16 ? (u32)read16(data + 2 * i) << 16 : read32(data + 4 * i);
}

INLINE void store_word(int kind, u8 *data, size_t i, u32 word) {
    u16 half = (u16)(word >> 16);
    if (kind <= E5)
        data[i] = (u8)(word >> 24);
    else if (kind <= BF16)
        memcpy(data + 2 * i, &half, 2);
    else
        memcpy(data + 4 * i, &word, 4);
}

INLINE void store64(u8 *data, size_t i, u64 word) {
    memcpy(data + 8 * i, &word, 8);
}

/* Unlike `?:`, it leaves the compiler no branch around float arithmetic. */
INLINE u32 pick(int condition, u32 yes, u32 no) {
    return no ^ ((yes ^ no) & (0u - (u32)condition));
}

INLINE float widen(int kind, u32 word) {
    if (kind != F16)
        return as_float(word);
    u32 rest = (word & ~SIGN) >> 3;
    u32 normal = rest + (rest >= 0x0F800000 ? 224u << 23 : 112u << 23);
    u32 tiny = float_bits(as_float(rest + (113u << 23)) - as_float(113u << 23));
    return as_float(pick(rest < 0x00800000, tiny, normal) | (word & SIGN));
}

/* To the nearest, ties to even. `value` is no NaN. */
INLINE u32 narrow(int kind, float value) {
    u32 bits = float_bits(value), rest = bits & ~SIGN;
    if (kind == F32)
        return bits;
    if (kind == BF16)
        return (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    u32 tiny = float_bits(as_float(rest) + 0.5f) - float_bits(0.5f);
    u32 normal = (rest - (112u << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
    return pick(rest < 113u << 23, tiny, MIN(normal, 0x7C00)) << 16 | (bits & SIGN);
}

/* Finite, and too large to have passed through denormals, which some threads flush to zero. */
INLINE int is_ordinary(u32 bits) {
    return (bits & ~SIGN) - (47u << 23) < (255u - 47) << 23;
}

INLINE int is_ordinary64(u64 bits) {
    return (bits & ~SIGN64) - ((u64)123 << 52) < (u64)(2047 - 123) << 52;
}

INLINE u32 extrapolate(float last, float before, float factor) {
    u32 guess = float_bits((last - before) * factor + last);
    return pick(is_ordinary(guess), guess, float_bits(last));
}

INLINE u64 extrapolate64(u64 last, u64 before, float factor) {
    u64 guess = double_bits((as_double(last) - as_double(before)) * factor + as_double(last));
    return is_ordinary64(guess) ? guess : last;
}

INLINE Values part_of(const Values *whole, size_t first, size_t count) {
    Values part = *whole;
    size_t item = item_size(whole->kind);
    part.size = count * item;
    part.data += first * item;
    part.last = part.last ? part.last + first * item : NULL;
    part.before = part.before ? part.before + first * item : NULL;
    return part;
}

/* One block's guesses, as words without a bound and as floats with one. */
typedef union {
    u32 narrow[BLOCK];
    u64 wide[BLOCK];
} Guesses;
