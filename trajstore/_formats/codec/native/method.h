/* Choosing a chunk's method, by trying each on a sample. */

enum { RUN = 16 };
#define MARGIN (1 - 1e-4) /* room for the rounding of a step */

typedef struct {
    Values values;
    size_t count;
    u8 data[8 * BLOCK], last[8 * BLOCK], before[8 * BLOCK];
} Sample;

/* Where a run starts. Uneven gaps, so that the runs do not all fall into the same columns. */
INLINE size_t run_start(size_t run, size_t runs, size_t n) {
    size_t gap = n / runs;
    return run * gap + (size_t)((u64)(u32)(run * 0x9E3779B9u) * (gap - RUN + 1) >> 32);
}

INLINE size_t run_count(size_t n) {
    return MIN(n / RUN, CLAMP(n / (16 * RUN), 8, BLOCK / RUN));
}

static void take_sample(const Values *of, Sample *sample) {
    size_t item = item_size(of->kind), n = of->size / item, runs = run_count(n);
    size_t length = (runs ? RUN : n) * item;
    for (size_t run = 0; run < runs; run++) {
        Values part = part_of(of, run_start(run, runs, n), RUN);
        for (size_t at = 0; at < length; at += length - 1)
            PREFETCH(part.data + at), PREFETCH(part.last ? part.last + at : NULL),
                PREFETCH(part.before ? part.before + at : NULL);
    }
    for (size_t run = 0; run < MAX(runs, 1); run++) {
        size_t at = runs ? run_start(run, runs, n) * item : 0;
        memcpy(sample->data + run * length, of->data + at, length);
        if (of->last)
            memcpy(sample->last + run * length, of->last + at, length);
        if (of->before)
            memcpy(sample->before + run * length, of->before + at, length);
    }
    sample->count = runs ? runs * RUN : n;
    sample->values = *of;
    sample->values.data = sample->data;
    sample->values.last = of->last ? sample->last : NULL;
    sample->values.before = of->before ? sample->before : NULL;
}

INLINE double value_at(int kind, const u8 *data, size_t i) {
    return kind == F64 ? as_double(read64(data + 8 * i)) : widen(kind, load_word(kind, data, i));
}

/* How much of the last step this one repeats, by least squares; 0 if hardly any. */
static float fit_factor(const Sample *sample) {
    double agreement = 0, squares = 0;
    for (size_t i = 0; i < sample->count; i++) {
        double last = value_at(sample->values.kind, sample->last, i);
        double earlier = last - value_at(sample->values.kind, sample->before, i);
        double both = (value_at(sample->values.kind, sample->data, i) - last) * earlier;
        if (fabs(both) <= DBL_MAX) {
            agreement += both;
            squares += earlier * earlier;
        }
    }
    double factor = agreement / squares;
    return fabs(factor) >= 1.0 / 16 && fabs(factor) <= 4 ? (float)factor : 0;
}

INLINE int common_zeros(const i32 *residuals, size_t n) {
    u32 all = 0;
    for (size_t i = 0; i < n; i++)
        all |= (u32)residuals[i];
    return all ? trailing_zeros(all) : 0;
}

/* About the bits that they take, in 256ths. */
static i64 cost_of(const i32 *residuals, const u16 *sides, size_t n) {
    int shift = common_zeros(residuals, n);
    i32 cost = 0;
    for (size_t i = 0; i < n; i++) {
        float size = fabsf((float)(residuals[i] >> shift));
        cost += (i32)(float_bits(1 + 4 * size) >> 15) - (127 << 8) + 512 * (sides[i] & FLIPPED);
    }
    return cost;
}

static i64 exact_cost(const Method *method, const Sample *sample) {
    i32 residuals[BLOCK], low[BLOCK];
    u16 sides[BLOCK];
    exact_residuals(method, &sample->values, sample->count, residuals, low, sides);
    i64 cost = cost_of(residuals, sides, sample->count);
    return sample->values.kind == F64 ? cost + cost_of(low, sides, sample->count) : cost;
}

/* Quantizing overwrites what it is given, so this works on a copy. */
static i64 bounded_cost(const Method *method, const Sample *sample, int *is_listing) {
    u8 data[8 * BLOCK], list[8 * BLOCK];
    i32 counts[BLOCK];
    u16 sides[BLOCK];
    Values copy = sample->values;
    copy.data = memcpy(data, sample->data, sample->count * item_size(copy.kind));
    u8 *end = quantize(method, &copy, sample->count, counts, sides, list);
    *is_listing = end > list;
    return cost_of(counts, sides, sample->count) + (end - list) * 8 * 256;
}

/* A power of two among the magnitudes. */
static u32 typical_word(const Sample *sample) {
    int kind = sample->values.kind, at = exponent_at(kind);
    u32 sum = 0, count = 0;
    for (size_t i = 0; i < sample->count; i += 3) {
        u32 word =
            kind == F64 ? read32(sample->data + 8 * i + 4) : load_word(kind, sample->data, i);
        sum += (word & ~SIGN) >> at;
        count += word << 1 != 0;
    }
    return count ? MIN(sum / count + 1, ~SIGN >> at) << at : 0;
}

static Method choose_guess(const Values *of, const Sample *sample) {
    int can_extrapolate = of->before && (of->kind >= F32 || of->allowed > 0);
    float factor = can_extrapolate ? fit_factor(sample) : 0;
    int most = factor != 0 ? 2 : of->last != NULL;
    Method best = {.reference = typical_word(sample)};
    i64 least = exact_cost(&best, sample);
    for (int bases = 1; bases <= MIN(most, of->kind >= F32 ? 2 : 1); bases++) {
        Method method = {.bases = bases, .factor = factor};
        i64 cost = exact_cost(&method, sample);
        if (cost <= least)
            best = method, least = cost;
    }
    if (!(of->allowed > 0))
        return best;
    /* Exact coding gains more from its contexts than this estimate shows. */
    i64 to_beat = least - least / 17;
    Method near = {0};
    int is_listing = 0, lists;
    least = INT64_MAX;
    for (int bases = 0; bases <= most; bases++) {
        Method method = {bases, 1, factor, 0, (float)(2 * of->allowed * MARGIN), 0};
        i64 cost = bounded_cost(&method, sample, &lists);
        if (cost < least)
            near = method, least = cost, is_listing = lists;
    }
    /* Rounding to a short float adds to the error, so a finer step may miss the bound less often.
     */
    for (int quarters = 7; quarters >= 4 && is_listing && of->kind < F32; quarters--) {
        Method method = near;
        method.step = (float)(quarters / 4.0 * of->allowed * MARGIN);
        i64 cost = bounded_cost(&method, sample, &is_listing);
        if (cost < least)
            near = method, least = cost;
    }
    if (least < to_beat)
        best = near;
    return best;
}

static Method choose_method(const Values *of) {
    Sample sample;
    take_sample(of, &sample);
    Method method = choose_guess(of, &sample);
    /* Longer words that are coded exactly have nearly all moved, and are extrapolated instead. */
    method.has_trend = of->before && method.bases && of->kind <= (method.is_bounded ? F32 : BF16);
    return method;
}
