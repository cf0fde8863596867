/* Lists of numbers below 2^31, in a Rice code or, if they vary widely, an exponential Golomb code.

   All unary parts come before all plain bits, so that a reader finds many in one word. */

typedef struct {
    int low_bits, is_wide;
} ListCode;

INLINE u32 unary_part(ListCode code, u32 number) {
    u32 high = number >> code.low_bits;
    return code.is_wide ? (u32)whole_log2(high + 1) : high;
}

/* Without the one bit that ends each unary part. */
INLINE u64 list_length(ListCode code, const u32 *numbers, size_t count) {
    u64 sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += unary_part(code, numbers[i]);
    return (sum << code.is_wide) + count * (u64)code.low_bits;
}

static ListCode choose_code(const u32 *numbers, size_t count) {
    u64 sum = 0, least = UINT64_MAX;
    u32 logarithms = 0;
    for (size_t i = 0; i < count; i++)
        sum += numbers[i], logarithms += (u32)whole_log2(numbers[i] + 1);
    int of_mean = whole_log2((u32)(sum / count) + 1), typical = (int)(logarithms / count);
    ListCode best = {0, 0};
    for (int fewer = 0; fewer < 2; fewer++) {
        ListCode rice = {MAX(of_mean - fewer, 0), 0}, wide = {MAX(typical - 2 * fewer, 0), 1};
        u64 length = list_length(rice, numbers, count);
        if (length < least)
            best = rice, least = length;
        if ((length = list_length(wide, numbers, count)) < least)
            best = wide, least = length;
    }
    return best;
}

/* Returns whether it took the wide code. */
static int put_list(BitWriter *sink, const u32 *numbers, size_t count) {
    if (!count)
        return 0;
    BitWriter to = *sink;
    ListCode code = choose_code(numbers, count);
    put_number(&to, (u32)code.low_bits);
    put_number(&to, (u32)code.is_wide);
    for (size_t i = 0; i < count; i++) {
        u32 zeros = unary_part(code, numbers[i]);
        for (; zeros > 31; zeros -= 31)
            put_plain(&to, 0, 31);
        put_plain(&to, 1u << zeros, (int)zeros + 1);
    }
    for (size_t i = 0; i < count; i++) {
        int bits = code.low_bits + (code.is_wide ? (int)unary_part(code, numbers[i]) : 0);
        u32 number = numbers[i] + ((u32)code.is_wide << code.low_bits);
        put_plain(&to, number & ((1u << bits) - 1), bits);
    }
    *sink = to;
    return code.is_wide;
}

/* Counts the zeros before each of the next ones. */
static void get_unary(BitReader *from, u32 *restrict zeros, size_t count) {
    size_t at = from->at, start = at, found = 0;
    for (; found < count && at < 8 * from->size; at += PEEKED_BITS)
        for (u64 word = peek(from, at); word && found < count; word &= word - 1) {
            size_t one = at + (size_t)trailing_zeros64(word);
            zeros[found++] = (u32)(one - start), start = one + 1;
        }
    from->at = start, from->failed |= found < count;
}

/* False if the list is malformed, or anything before it was. */
static int get_list(BitReader *from, u32 *restrict numbers, size_t count) {
    if (!count || from->failed)
        return !from->failed;
    int low_bits = get_number(from, 30), is_wide = get_number(from, 1);
    get_unary(from, numbers, count);
    size_t at = from->at, end = 8 * from->size;
    u64 all = 0;
    if (from->failed)
        return 0;
    for (size_t i = 0; i < count && at <= end; i++) {
        int extra = is_wide ? (int)MIN(numbers[i], 32u - (u32)low_bits) : 0;
        u64 high = is_wide ? ((u64)1 << extra) - 1 : numbers[i];
        u64 number = (high << low_bits) + (peek(from, at) & (((u64)1 << (low_bits + extra)) - 1));
        numbers[i] = (u32)number, all |= number, at += (size_t)(low_bits + extra);
    }
    from->failed = at > end || all >> 31;
    from->at = MIN(at, end);
    return !from->failed;
}
