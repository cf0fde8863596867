/* Coding with a bounded error: an element is its guess plus a whole number of steps.

   The encoder decodes each element, and lists those that would miss the bound. A zero keeps its
   bits. Both are marked as FLIPPED, with one of these in place of the number of steps. */

enum { PLUS_ZERO, MINUS_ZERO, LISTED };
#define MOST_STEPS 4194304.0f
#define ROUNDER 12582912.0f /* adding it rounds a float of fewer than MOST_STEPS to a whole one */

#define BY_BOUNDED_KIND(kind, function, ...)                                                       \
    if (kind == F16)                                                                               \
        function(F16, __VA_ARGS__);                                                                \
    else if (kind == BF16)                                                                         \
        function(BF16, __VA_ARGS__);                                                               \
    else                                                                                           \
        function(F32, __VA_ARGS__);

INLINE void guess_floats(int kind, const Method *method, const u8 *restrict last,
                         const u8 *restrict before, size_t n, u32 *restrict guess,
                         u16 *restrict sides) {
    float factor = method->factor;
    if (method->bases == 2)
        for (size_t i = 0; i < n; i++)
            guess[i] = extrapolate(widen(kind, load_word(kind, last, i)),
                                   widen(kind, load_word(kind, before, i)), factor);
    else
        for (size_t i = 0; i < n; i++)
            guess[i] = float_bits(widen(kind, load_word(kind, last, i)));
    for (size_t i = 0; i < n; i++) {
        u32 word = load_word(kind, last, i);
        guess[i] = pick(word << 1 == 0, word, pick(is_ordinary(guess[i]), guess[i], 0));
        sides[i] = word << 1 ? 0 : ZERO_GUESS;
    }
}

static void guess_near(const Method *method, const Values *of, size_t n, Guesses *guess,
                       u16 *restrict sides) {
    if (!method->bases) {
        memset(guess, 0, n * (of->kind == F64 ? 8 : 4));
        memset(sides, 0, 2 * n);
    } else if (of->kind == F64) {
        for (size_t i = 0; i < n; i++) {
            u64 last = read64(of->last + 8 * i), word = last;
            if (method->bases == 2)
                word = extrapolate64(last, read64(of->before + 8 * i), method->factor);
            guess->wide[i] = last << 1 == 0 ? last : is_ordinary64(word) ? word : 0;
            sides[i] = last << 1 ? 0 : ZERO_GUESS;
        }
    } else {
        BY_BOUNDED_KIND(of->kind, guess_floats, method, of->last, of->before, n, guess->narrow,
                        sides)
    }
}

INLINE u32 after_steps(int kind, u32 guess, i32 steps, float step) {
    u32 sum = float_bits((float)steps * step + as_float(guess));
    return narrow(kind, as_float(pick(steps == 0, guess, sum)));
}

INLINE u64 after_steps64(u64 guess, i32 steps, double step) {
    return steps ? double_bits(steps * step + as_double(guess)) : guess;
}

INLINE void count_steps(int kind, float step, float allowed, u8 *restrict data, size_t n,
                        const u32 *restrict guess, i32 *restrict counts, u16 *restrict sides,
                        u32 *missed) {
    float inverse = 1 / step;
    u32 any = 0;
    for (size_t i = 0; i < n; i++) {
        u32 word = load_word(kind, data, i);
        float value = widen(kind, word), exact = (value - as_float(guess[i])) * inverse;
        u32 rounded = float_bits(exact + ROUNDER) - float_bits(ROUNDER);
        i32 steps = (i32)pick(fabsf(exact) < MOST_STEPS, rounded, 0);
        u32 decoded = after_steps(kind, guess[i], steps, step);
        int is_zero = word << 1 == 0, is_near = fabsf(widen(kind, decoded) - value) <= allowed;
        int is_good = (is_near & !is_zero) | (decoded == word);
        counts[i] = (i32)pick(is_good, (u32)steps, pick(is_zero, word >> 31, LISTED));
        sides[i] |= (u16)!is_good;
        any |= (u32)(!is_good & !is_zero);
        store_word(kind, data, i, pick(is_good, decoded, word));
    }
    *missed = any;
}

/* Leaves the decoded values in `of`, and adds the missed ones to `list`. Returns its new end. */
static u8 *quantize(const Method *method, const Values *of, size_t n, i32 *counts, u16 *sides,
                    u8 *list) {
    Guesses guess;
    guess_near(method, of, n, &guess, sides);
    u32 missed = 1;
    if (of->kind != F64) {
        BY_BOUNDED_KIND(of->kind, count_steps, (float)method->step, (float)of->allowed, of->data, n,
                        guess.narrow, counts, sides, &missed)
    } else {
        double inverse = 1 / method->step;
        for (size_t i = 0; i < n; i++) {
            u64 word = read64(of->data + 8 * i);
            double exact = (as_double(word) - as_double(guess.wide[i])) * inverse;
            i32 steps = fabs(exact) < 1e9 ? (i32)(exact + copysign(0.5, exact)) : 0;
            u64 decoded = after_steps64(guess.wide[i], steps, method->step);
            int is_near = fabs(as_double(decoded) - as_double(word)) <= of->allowed;
            int is_good = (is_near && word << 1) || decoded == word;
            counts[i] = is_good ? steps : word << 1 ? LISTED : (i32)(word >> 63);
            sides[i] |= (u16)!is_good;
            store64(of->data, i, is_good ? decoded : word);
        }
    }
    size_t item = item_size(of->kind);
    for (size_t i = 0; missed && i < n; i++)
        if (sides[i] & FLIPPED && counts[i] == LISTED) {
            memcpy(list, of->data + item * i, item);
            list += item;
        }
    return list;
}

INLINE int is_marked(u32 change) {
    return (change + (1u << 30)) >> 31;
}

INLINE void take_steps(int kind, float step, u8 *restrict data, size_t n, const u32 *restrict guess,
                       const u32 *restrict changes, u32 *listed) {
    u32 any = 0;
    for (size_t i = 0; i < n; i++) {
        u32 change = changes[i], word = after_steps(kind, guess[i], (i32)change, step);
        store_word(kind, data, i, pick(is_marked(change), change << 31, word));
        any |= change == SIGN + LISTED;
    }
    *listed = any;
}

/* Returns what is left of the list, or NULL if it is too short. */
static const u8 *apply_steps(const Method *method, const Values *to, size_t n, const Guesses *guess,
                             const u32 *changes, const u8 *list, const u8 *list_end) {
    u32 listed = 1;
    if (to->kind != F64) {
        BY_BOUNDED_KIND(to->kind, take_steps, (float)method->step, to->data, n, guess->narrow,
                        changes, &listed)
    } else {
        for (size_t i = 0; i < n; i++) {
            u64 word = after_steps64(guess->wide[i], (i32)changes[i], method->step);
            store64(to->data, i, is_marked(changes[i]) ? (u64)changes[i] << 63 : word);
        }
    }
    size_t item = item_size(to->kind);
    for (size_t i = 0; listed && i < n; i++)
        if (changes[i] == SIGN + LISTED) {
            if (list == list_end)
                return NULL;
            memcpy(to->data + item * i, list, item);
            list += item;
        }
    return list;
}
