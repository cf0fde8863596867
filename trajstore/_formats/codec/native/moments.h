/* A chunk's summary figures. Values that are not finite, or would overflow, are left to NumPy. */

enum { SUMS = 16 }; /* kept apart, so that vectors of any width add in the same order */

typedef struct {
    double pivot, first[SUMS], second[SUMS], moved[SUMS];
    i64 low, high; /* the bits of doubles, made to sort as integers */
    size_t zeros;
} Totals;

INLINE i64 sortable(i64 bits) {
    return bits ^ (i64)((u64)(bits >> 63) >> 1);
}

INLINE void widen_all(int kind, const u8 *restrict data, size_t n, const float *restrict floats,
                      float *restrict out) {
    for (size_t i = 0; i < n; i++)
        out[i] = kind <= E5 ? floats[data[i]] : widen(kind, load_word(kind, data, i));
}

/* The sums are taken about a pivot, or the variance of values far from zero would cancel. */
#define ADD_UP(name, type)                                                                         \
    static void name(Totals *totals, const type *restrict now, const type *restrict past,          \
                     size_t n) {                                                                   \
        double first[SUMS], second[SUMS], moved[SUMS], pivot = totals->pivot;                      \
        for (size_t i = 0; i < SUMS; i++)                                                          \
            first[i] = second[i] = moved[i] = 0;                                                   \
        for (size_t at = 0; at < n; at += SUMS) {                                                  \
            KEEP_LOOP for (size_t i = 0; i < SUMS; i++) {                                          \
                double off = now[at + i] - pivot, change = (double)now[at + i] - past[at + i];     \
                first[i] += off, second[i] += off * off, moved[i] += change * change;              \
            }                                                                                      \
        }                                                                                          \
        for (size_t i = 0; i < SUMS; i++) {                                                        \
            totals->first[i] += first[i], totals->second[i] += second[i];                          \
            totals->moved[i] += moved[i];                                                          \
        }                                                                                          \
    }
ADD_UP(add_floats, float)
ADD_UP(add_doubles, double)

static void add_narrow(Totals *totals, int kind, const u8 *data, const u8 *past, size_t n,
                       const float *floats, int is_first) {
    float now[BLOCK], old[BLOCK];
    i32 low = INT32_MAX, high = INT32_MIN, zeros = 0;
    BY_KIND(kind, widen_all, data, n, floats, now)
    if (past)
        BY_KIND(kind, widen_all, past, n, floats, old)
    if (is_first)
        totals->pivot = now[0];
    for (size_t i = 0; i < n; i++) {
        i32 bits = (i32)float_bits(now[i]), key = bits ^ (i32)((u32)(bits >> 31) >> 1);
        low = MIN(low, key), high = MAX(high, key), zeros += (u32)bits << 1 == 0;
    }
    i32 ends[] = {low, high};
    for (int i = 0; i < 2; i++) {
        double end = as_float((u32)ends[i] ^ (u32)(ends[i] >> 31) >> 1);
        i64 key = sortable((i64)double_bits(end));
        totals->low = MIN(totals->low, key), totals->high = MAX(totals->high, key);
    }
    totals->zeros += (size_t)zeros;
    for (; n % SUMS; n++)
        now[n] = old[n] = (float)totals->pivot;
    add_floats(totals, now, past ? old : now, n);
}

static void add_wide(Totals *totals, const u8 *data, const u8 *past, size_t n, int is_first) {
    double now[BLOCK], old[BLOCK];
    i64 low = totals->low, high = totals->high;
    size_t zeros = 0;
    memcpy(now, data, 8 * n);
    if (past)
        memcpy(old, past, 8 * n);
    if (is_first)
        totals->pivot = now[0];
    for (size_t i = 0; i < n; i++) {
        i64 key = sortable((i64)double_bits(now[i]));
        low = MIN(low, key), high = MAX(high, key), zeros += double_bits(now[i]) << 1 == 0;
    }
    totals->low = low, totals->high = high, totals->zeros += zeros;
    for (; n % SUMS; n++)
        now[n] = old[n] = totals->pivot;
    add_doubles(totals, now, past ? old : now, n);
}

static Moments measure(int kind, const u8 *data, const u8 *past, size_t size, const float *floats) {
    size_t item = item_size(kind), n = size / item;
    Totals totals = {.low = INT64_MAX, .high = INT64_MIN};
    for (size_t at = 0; at < n; at += BLOCK) {
        const u8 *now = data + at * item, *old = past ? past + at * item : NULL;
        if (kind == F64)
            add_wide(&totals, now, old, MIN(BLOCK, n - at), !at);
        else
            add_narrow(&totals, kind, now, old, MIN(BLOCK, n - at), floats, !at);
    }
    double first = 0, second = 0, moved = 0, count = (double)n;
    for (size_t i = 0; i < SUMS; i++)
        first += totals.first[i], second += totals.second[i], moved += totals.moved[i];
    double low = as_double((u64)sortable(totals.low)), high = as_double((u64)sortable(totals.high));
    int has_underflow = (low < high && second < 1e-280) ||
                        (kind == F64 && past && moved < 1e-280 && memcmp(data, past, size));
    if (!n || !(second + moved < 1e300) || has_underflow)
        return (Moments){0};
    double off = first / count, std = sqrt(MAX(second / count - off * off, 0));
    double update = past ? sqrt(moved) : -1;
    return (Moments){count, totals.pivot + off, std, low, high, (double)totals.zeros, 0, update};
}

static Moments measure_changes(const Values *of, const SparseWork *changes, Moments known,
                               const float *floats) {
    Moments now = known;
    double first = 0, second = 0, moved = 0;
    int kind = of->kind, has_lost_an_end = 0;
    for (size_t i = 0; i < changes->count; i++) {
        u32 at = changes->places[i];
        double value = kind <= E5 ? floats[of->data[at]] : value_at(kind, of->data, at);
        double old = kind <= E5 ? floats[of->last[at]] : value_at(kind, of->last, at);
        first += value - old, moved += (value - old) * (value - old);
        second += (value - old) * ((value - known.mean) + (old - known.mean));
        now.zeros += (value == 0) - (old == 0);
        now.min = MIN(now.min, value), now.max = MAX(now.max, value);
        has_lost_an_end |= old == known.min || old == known.max;
    }
    double off = first / known.count, variance = known.std * known.std;
    now.mean += off, now.update = sqrt(moved);
    now.std = sqrt(MAX(variance + second / known.count - off * off, 0));
    /* A spread that has fallen far is a small difference of large sums. */
    int is_exact = moved < 1e300 && known.non_finite == 0 && 2 * now.std >= known.std;
    return is_exact && !has_lost_an_end ? now : (Moments){0};
}
