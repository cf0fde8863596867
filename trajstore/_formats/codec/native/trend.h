/* The step before as a context. An element that has just moved tends to move again, and the same
   way. So it gets tables of its own, and its residual is counted in that direction. */

INLINE void compare_magnitudes(int kind, const u8 *restrict last, const u8 *restrict before,
                               size_t n, u16 *restrict sides) {
    for (size_t i = 0; i < n; i++) {
        i32 now = (i32)(load_word(kind, last, i) & ~SIGN);
        i32 earlier = (i32)(load_word(kind, before, i) & ~SIGN);
        sides[i] |= (u16)(now == earlier ? 0 : now < earlier ? MOVED | DOWN : MOVED);
    }
}

/* Each limit lies far above the denormals, which some threads flush to zero. */
INLINE void compare_values(int kind, float step, const u8 *restrict last, const u8 *restrict before,
                           size_t n, u16 *restrict sides) {
    for (size_t i = 0; i < n; i++) {
        float move =
            widen(kind, load_word(kind, last, i)) - widen(kind, load_word(kind, before, i));
        sides[i] |= (u16)((fabsf(move) > step / 2 ? MOVED : 0) | (move < -step / 4096 ? DOWN : 0));
    }
}

/* Exact residuals are of magnitudes, and bounded ones of values. */
static void note_trend(const Method *method, const Values *of, size_t n, u16 *sides) {
    if (method->is_bounded) {
        BY_BOUNDED_KIND(of->kind, compare_values, (float)method->step, of->last, of->before, n,
                        sides)
    } else {
        BY_KIND(of->kind, compare_magnitudes, of->last, of->before, n, sides)
    }
}

/* It is its own reverse. */
static void turn_residuals(size_t n, const u16 *restrict sides, u32 *restrict residuals) {
    for (size_t i = 0; i < n; i++)
        residuals[i] = sides[i] & DOWN ? 0u - residuals[i] : residuals[i];
}

/* About the bits that the trend tells of these residuals' signs, and of which are zero. */
static float trend_information(size_t n, const u16 *sides, const i32 *residuals) {
    u32 moved = 0, moves = 0, moves_again = 0, goes_on = 0;
    for (size_t i = 0; i < n; i++) {
        u32 has_moved = (sides[i] & MOVED) != 0, again = has_moved & (residuals[i] != 0);
        moved += has_moved, moves += residuals[i] != 0, moves_again += again;
        goes_on += again & ((residuals[i] < 0) == ((sides[i] & DOWN) != 0));
    }
    /* Chi-squared stands in for the logarithms, which would differ between C libraries. */
    double all = (double)n, excess = all * moves_again - (double)moved * moves;
    double spread = moved * (all - moved) * moves * (all - moves),
           lead = 2.0 * goes_on - moves_again;
    return (float)(0.72 * (all * excess * excess / (spread + 1) + lead * lead / (moves_again + 1)));
}

/* A reader that patches floats of two bytes in place needs no more of the frame before than this:
   a bit for each element that has shrunk, and one for each that has grown. Four go into a byte. */
static void pack_trend(const u8 *restrict last, const u8 *restrict before, size_t size,
                       u8 *restrict trend) {
    for (size_t at = 0; at < size / 2; at += BLOCK) {
        u8 codes[BLOCK + 4];
        size_t n = MIN(BLOCK, size / 2 - at);
        for (size_t i = 0; i < n; i++) {
            i16 now = read16(last + 2 * (at + i)) & 0x7FFF,
                old = read16(before + 2 * (at + i)) & 0x7FFF;
            codes[i] = (u8)((now < old) | (now > old) << 1);
        }
        memset(codes + n, 0, 4);
        for (size_t i = 0; i < (n + 3) / 4; i++)
            trend[at / 4 + i] = (u8)(read32(codes + 4 * i) * 0x01041040u >> 24);
    }
}

/* Makes up a frame before that gives the same trend, and returns it. */
static u8 *unpack_trend(const u8 *restrict trend, const u8 *restrict last, size_t size,
                        u8 *restrict before) {
    for (size_t at = 0; at < size / 2; at += BLOCK) {
        u8 codes[BLOCK + 4];
        size_t n = MIN(BLOCK, size / 2 - at);
        for (size_t i = 0; i < (n + 3) / 4; i++) {
            u32 byte = trend[at / 4 + i],
                four = (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303;
            memcpy(codes + 4 * i, &four, 4);
        }
        for (size_t i = 0; i < n; i++) {
            u16 word = (u16)(read16(last + 2 * (at + i)) + (codes[i] & 1) - (codes[i] >> 1));
            memcpy(before + 2 * (at + i), &word, 2);
        }
    }
    return before;
}
