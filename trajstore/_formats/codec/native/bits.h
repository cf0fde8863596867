/* Floats as bits, and the bit strings that hold a plane's header. */

#define CAST(name, from, to)                                                                       \
    INLINE to name(from value) {                                                                   \
        to same;                                                                                   \
        memcpy(&same, &value, sizeof same);                                                        \
        return same;                                                                               \
    }
CAST(as_float, u32, float)
CAST(as_double, u64, double)
CAST(float_bits, float, u32)
CAST(double_bits, double, u64)

#define SIGN 0x80000000u
#define SIGN64 0x8000000000000000u

/* Of a value that is not zero. */
INLINE int trailing_zeros(u32 value) {
#ifdef _MSC_VER
    unsigned long at;
    _BitScanForward(&at, value);
    return (int)at;
#else
    return __builtin_ctz(value);
#endif
}

INLINE int trailing_zeros64(u64 value) {
#ifdef _MSC_VER
    return (u32)value ? trailing_zeros((u32)value) : 32 + trailing_zeros((u32)(value >> 32));
#else
    return __builtin_ctzll(value);
#endif
}

/* Compilers know this sequence, and use one instruction where the processor has it. */
INLINE u32 count_ones(u64 word) {
    word -= word >> 1 & 0x5555555555555555u;
    word = (word & 0x3333333333333333u) + (word >> 2 & 0x3333333333333333u);
    return (u32)(((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0Fu) * 0x0101010101010101u >> 56);
}

/* Rounded down. Floats vectorize where counting zeros does not; the mask stops their rounding. */
INLINE i32 whole_log2(u32 below_2_31) {
    return (i32)(float_bits((float)(i32)(below_2_31 & ~(below_2_31 >> 1))) >> 23) - 127;
}

/* Within 0.01, and unlike the C library's the same everywhere. */
INLINE float rough_log2(float positive) {
    u32 bits = float_bits(positive);
    float fraction = as_float((bits & 0x7FFFFF) | 0x3F800000) - 1;
    return (float)((i32)(bits >> 23) - 127) + fraction + 0.346f * fraction * (1 - fraction);
}

INLINE u32 magnitude(i32 value) {
    return value < 0 ? 0u - (u32)value : (u32)value;
}

INLINE u32 zigzag(i32 value) {
    return 2 * magnitude(value) - (value < 0);
}

INLINE int number_length(u32 value) {
    return 2 * whole_log2(value + 1) + 1;
}

typedef struct {
    u8 *next;
    u64 pending;
    int count;
} BitWriter;

/* Of at most 56 bits. */
INLINE void put_plain(BitWriter *to, u64 value, int bits) {
    to->pending |= value << to->count;
    to->count += bits;
    memcpy(to->next, &to->pending, 8);
    to->next += to->count >> 3;
    to->pending >>= to->count & 56;
    to->count &= 7;
}

/* An Elias gamma code, of a value below 2^24. */
INLINE void put_number(BitWriter *to, u32 value) {
    int zeros = whole_log2(++value);
    put_plain(to, (u64)(2 * (value - (1u << zeros)) + 1) << zeros, 2 * zeros + 1);
}

INLINE void put_signed(BitWriter *to, i32 value) {
    put_number(to, zigzag(value));
}

INLINE u8 *end_bits(BitWriter *to) {
    return to->next + (to->count > 0);
}

/* After a failure it gives zeros, so that a caller can check once, at the end. */
typedef struct {
    const u8 *data;
    size_t size, at;
    int failed;
} BitReader;

enum { PEEKED_BITS = 56 };

/* The bits from `at` on, which is not past the end. There, they are zeros. */
INLINE u64 peek(const BitReader *from, size_t at) {
    size_t byte = at >> 3;
    u64 ahead = 0;
    if (byte + 8 <= from->size)
        ahead = read64(from->data + byte);
    else
        for (size_t i = from->size; i > byte;)
            ahead = ahead << 8 | from->data[--i];
    return ahead >> (at & 7) & (((u64)1 << PEEKED_BITS) - 1);
}

INLINE i32 get_number(BitReader *from, i32 most) {
    u64 ahead = peek(from, from->at);
    int zeros = trailing_zeros((u32)ahead | 1u << 25);
    i32 value = (i32)((u32)(ahead >> (zeros + 1)) & ((1u << zeros) - 1)) + (1 << zeros) - 1;
    size_t end = from->at + 2 * (size_t)zeros + 1;
    if (value > most || end > 8 * from->size) {
        from->failed = 1;
        return 0;
    }
    from->at = end;
    return value;
}

INLINE i32 get_signed(BitReader *from, i32 most) {
    i32 value = get_number(from, 2 * most);
    return (value >> 1) ^ -(value & 1);
}
