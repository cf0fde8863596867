/* Exact coding: an element's magnitude minus its guess's, and whether their signs differ. */

INLINE void guess_words(int kind, const Method *method, const u8 *restrict last,
                        const u8 *restrict before, size_t n, u32 *restrict guess,
                        u16 *restrict sides) {
    float factor = method->factor;
    if (kind == F32 && method->bases == 2)
        for (size_t i = 0; i < n; i++)
            guess[i] = extrapolate(as_float(read32(last + 4 * i)), as_float(read32(before + 4 * i)),
                                   factor);
    else
        for (size_t i = 0; i < n; i++)
            guess[i] = load_word(kind, last, i);
    for (size_t i = 0; i < n; i++) {
        u32 rest = guess[i] & ~SIGN;
        sides[i] = (u16)(rest ? rest >> exponent_at(kind) << 1 : ZERO_GUESS);
    }
}

static void guess_exact(const Method *method, const Values *of, size_t n, Guesses *guess,
                        u16 *restrict sides) {
    if (!method->bases) {
        memset(sides, 0, 2 * n);
    } else if (of->kind == F64) {
        for (size_t i = 0; i < n; i++) {
            u64 word = read64(of->last + 8 * i);
            if (method->bases == 2)
                word = extrapolate64(word, read64(of->before + 8 * i), method->factor);
            guess->wide[i] = word;
            sides[i] = (u16)(word << 1 ? word << 1 >> 53 << 1 : ZERO_GUESS);
        }
    } else {
        BY_KIND(of->kind, guess_words, method, of->last, of->before, n, guess->narrow, sides)
    }
}

/* With no base, zero and the reference change places, so that a zero's residual is zero. */
#define SWAPPED(rest, reference) ((rest) == 0 ? (reference) : (rest) == (reference) ? 0 : (rest))

INLINE void subtract_words(int kind, const Method *method, const u8 *restrict data, size_t n,
                           const u32 *restrict guess, i32 *restrict residuals,
                           u16 *restrict sides) {
    u32 reference = method->reference;
    if (method->bases)
        for (size_t i = 0; i < n; i++) {
            u32 word = load_word(kind, data, i);
            residuals[i] = (i32)(word & ~SIGN) - (i32)(guess[i] & ~SIGN);
            sides[i] |= (u16)((word ^ guess[i]) >> 31);
        }
    else
        for (size_t i = 0; i < n; i++) {
            u32 word = load_word(kind, data, i), rest = word & ~SIGN;
            residuals[i] = (i32)SWAPPED(rest, reference) - (i32)reference;
            sides[i] = (u16)(word >> 31);
        }
}

/* A float64 residual has two planes: `residuals` counts 2^32s, and `low` is the signed rest. */
static void exact_residuals(const Method *method, const Values *of, size_t n, i32 *residuals,
                            i32 *low, u16 *sides) {
    Guesses guess;
    guess_exact(method, of, n, &guess, sides);
    if (of->kind != F64) {
        BY_KIND(of->kind, subtract_words, method, of->data, n, guess.narrow, residuals, sides)
        return;
    }
    u64 reference = (u64)method->reference << 32;
    for (size_t i = 0; i < n; i++) {
        u64 word = read64(of->data + 8 * i), rest = word & ~SIGN64;
        u64 from = method->bases ? guess.wide[i] : reference;
        u64 residual = (method->bases ? rest : SWAPPED(rest, reference)) - (from & ~SIGN64);
        residuals[i] = (i32)(u32)((residual + SIGN) >> 32);
        low[i] = (i32)(u32)residual;
        sides[i] |= (u16)((word ^ from) >> 63);
    }
}

INLINE void add_words(int kind, const Method *method, u8 *restrict data, size_t n,
                      const u32 *restrict guess, const u32 *restrict changes) {
    u32 reference = method->reference;
    if (method->bases)
        for (size_t i = 0; i < n; i++)
            store_word(kind, data, i, guess[i] + changes[i]);
    else
        for (size_t i = 0; i < n; i++) {
            u32 word = reference + changes[i], rest = word & ~SIGN;
            store_word(kind, data, i, (word & SIGN) | SWAPPED(rest, reference));
        }
}

/* A change is a residual, plus 2^31 where the sign flips. */
static void apply_exact(const Method *method, const Values *to, size_t n, const Guesses *guess,
                        const u32 *changes, const u32 *low) {
    if (to->kind != F64) {
        BY_KIND(to->kind, add_words, method, to->data, n, guess->narrow, changes)
        return;
    }
    u64 reference = (u64)method->reference << 32;
    for (size_t i = 0; i < n; i++) {
        u64 word = ((u64)changes[i] << 32) + (u64)(i64)(i32)low[i];
        word += method->bases ? guess->wide[i] : reference;
        u64 rest = word & ~SIGN64;
        store64(to->data, i, method->bases ? word : (word & SIGN64) | SWAPPED(rest, reference));
    }
}
