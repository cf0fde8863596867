/* Fitting a model to a plane's residuals. Any model decodes; a good one is only smaller. */

/* Sizes on the benchmarks' runs hardly change with half or twice these. */
enum {
    PER_TABLE = 2000, /* elements that pay for a table */
    PER_END = 600, /* so many, at the lowest and at the highest levels, share their neighbours' */
    TOP = 6,       /* levels beyond a residual as large as its guess */
    UNDER = 6,     /* and those just short of it, which differ in shape */
};

typedef struct {
    i32 *residuals;
    u16 *sides;
    size_t n, row_length, first_element;
    int exponent_at; /* of the words that were subtracted; 0 where they are no such words */
    int is_alone;    /* whether they are differences from one reference */
    int has_trend;
} Plane;

typedef struct {
    i32 exponent; /* doubled, as in a side */
    float share;  /* of the residuals that are not zero */
} Typical;

/* Weights move by amounts that ignore their size, so their residuals shrink as exponents grow.
   An optimizer's variances move in proportion, and theirs do not. */
static Typical look_at_exponents(const Plane *plane, Model *model) {
    size_t runs = run_count(plane->n), moved = 0;
    i64 count = 0, x = 0, y = 0, xx = 0, xy = 0;
    for (size_t run = 0; run < runs; run++) {
        size_t start = run_start(run, runs, plane->n);
        i32 run_count = 0, run_x = 0, run_y = 0, run_xx = 0, run_xy = 0, run_moved = 0;
        for (size_t i = start; i < start + RUN; i++) {
            float size = fabsf((float)(plane->residuals[i] >> model->shift));
            i32 counts = plane->sides[i] < ZERO_GUESS, side = plane->sides[i] & EXPONENT;
            i32 level = counts * ((i32)(float_bits(1 + 2 * size) >> 22) - 254);
            run_count += counts, run_x += side, run_y += level, run_moved += level > 0;
            run_xx += side * side, run_xy += side * level;
        }
        count += run_count, x += run_x, y += run_y, xx += run_xx, xy += run_xy;
        moved += (size_t)run_moved;
    }
    i64 spread = count * xx - x * x, fall = x * y - count * xy;
    float share = count ? (float)moved / (float)count : 1;
    /* Where most do not move, the slope is flat whatever the cause. */
    model->by_exponent = spread > 0 && (double)fall > 0.3 * share * share * (double)spread;
    return (Typical){model->by_exponent ? (i32)(x / count) & ~1 : 0, share};
}

/* In a fixed order, so that vectors of any width give the same. `line` has room for padding. */
INLINE float sum_of(float *restrict line, size_t n) {
    float sums[16] = {0};
    memset(line + n, 0, sizeof sums);
    for (size_t at = 0; at < n; at += 16)
        KEEP_LOOP
    for (size_t i = 0; i < 16; i++)
        sums[i] += line[at + i];
    for (size_t i = 0; i < 8; i++)
        sums[i] += sums[i + 8];
    for (size_t i = 0; i < 4; i++)
        sums[i] += sums[i + 4];
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* Each row's mean residual, and each column's mean share of that. Returns the mean of all. */
static float take_means(const Plane *plane, const Model *model, i32 typical, Encoder *work) {
    size_t width = (size_t)model->width, column = (size_t)model->phase, moving = 0;
    float *restrict line = work->line, total = 0;
    i32 shift = model->shift, mask = model->by_exponent ? EXPONENT : 0;
    memset(work->column_means, 0, width * sizeof(float));
    for (size_t at = 0, row = 0; at < plane->n; row++, column = 0) {
        size_t count = MIN(width - column, plane->n - at);
        const i32 *restrict residuals = plane->residuals + at;
        const u16 *restrict sides = plane->sides + at;
        for (size_t i = 0; i < count; i++) {
            i32 side = sides[i], exponent = CLAMP((side & mask) - typical, -80, 80);
            u32 unit = pick(side < ZERO_GUESS, (u32)(254 + exponent) << 22, 0);
            line[i] = fabsf((float)(residuals[i] >> shift)) * as_float(unit);
        }
        float sum = sum_of(line, count), mean = work->row_means[row] = sum / (float)count;
        if (mean > 0) {
            float *restrict columns = work->column_means + column, inverse = 1 / mean;
            for (size_t i = 0; i < count; i++)
                columns[i] += line[i] * inverse;
            moving += count, total += sum;
        }
        at += count;
    }
    for (size_t i = 0; moving && i < width; i++)
        work->column_means[i] *= (float)width / (float)moving;
    return total / (float)plane->n;
}

INLINE i32 level_of(float mean) {
    return (i32)(2 * rough_log2(MAX(mean, 1e-30f)) + 1000.5f) - 1000;
}

/* Scales about their median, which it returns; or zeros and the level of `mean`, if they would
   cost more bits than they save. `weight` is the bits that one saves for each halving. */
static i32 round_scales(const float *means, size_t count, float mean, float weight, float least,
                        i16 *scales, i32 *present) {
    i32 center = level_of(mean), lowest = CLAMP(level_of(least) - center, -64, -2);
    i32 seen[128] = {0}, sum = 0, cost = 0, median = 0;
    for (size_t i = 0; i < count; i++) {
        i32 level = level_of(means[i]) - center;
        scales[i] = (i16)CLAMP(level, lowest, 63);
        sum += (i32)(512 * rough_log2(MAX(means[i] / MAX(mean, 1e-30f), 1.0f / 64)));
    }
    for (size_t i = 0; i < count; i++)
        seen[scales[i] + 64]++;
    for (size_t below = 0; 2 * (below += (size_t)seen[median]) < count;)
        median++;
    median -= 64;
    for (size_t i = 0; i < count; i++) {
        scales[i] = (i16)(scales[i] - median);
        cost += number_length(zigzag(scales[i]));
    }
    *present = mean > 0 && (float)-sum / 512 * weight > 0.75f * (float)cost;
    if (!*present)
        memset(scales, 0, 2 * count);
    return center + (*present ? median : 0);
}

static void fit_scales(const Plane *plane, Model *model, Encoder *work) {
    size_t n = plane->n, length = plane->row_length;
    int is_matrix = length >= LEAST_WIDTH && length <= MOST_COLUMNS && 4 * length <= n;
    model->width = is_matrix ? (i32)length : 128;
    model->phase = is_matrix ? (i32)(plane->first_element % length) : 0;
    Typical typical = look_at_exponents(plane, model);
    size_t rows = row_count(model, n), width = (size_t)model->width;
    float mean = take_means(plane, model, typical.exponent, work);
    float weight = MIN(1, 1.5f * typical.share), least = MIN(mean / 64, 1.0f / 64);
    least = MAX(least, mean / 4096);
    model->base =
        typical.exponent + round_scales(work->row_means, rows, mean, weight * (float)width, least,
                                        model->rows, &model->has_rows);
    model->base += round_scales(work->column_means, width, 1, mean > 0 ? weight * (float)rows : 0,
                                least / MAX(mean, 1e-30f), model->columns, &model->has_columns);
}

/* Which levels get tables of their own. Those in between differ only in their plain bits. */
static void fit_tables(const Plane *plane, Model *model) {
    size_t runs = run_count(plane->n), seen[HIGHEST_LEVEL - LOWEST_LEVEL + 1] = {0};
    /* A residual that outgrows its guess only counts exponents, and so stops growing. */
    i32 full = plane->exponent_at && model->by_exponent ? plane->exponent_at - model->shift : 31;
    i32 ceiling = CLAMP(2 * full + TOP, 0, HIGHEST_LEVEL);
    for (size_t run = 0; run < runs; run++) {
        i16 levels[RUN];
        size_t start = run_start(run, runs, plane->n);
        find_levels(model, start, RUN, plane->sides + start, levels);
        for (size_t i = 0; i < RUN; i++)
            seen[CLAMP(levels[i], LOWEST_LEVEL, ceiling) - LOWEST_LEVEL]++;
    }
    size_t rare = MIN(runs * RUN * PER_END / plane->n, runs * RUN / 16), passed = 0;
    i32 low = LOWEST_LEVEL, high = ceiling;
    if (!runs)
        low = high = CLAMP(model->base, LOWEST_LEVEL, ceiling);
    while (low < high && (passed += seen[low - LOWEST_LEVEL]) <= rare)
        low++;
    for (passed = 0; low < high && (passed += seen[high - LOWEST_LEVEL]) <= rare;)
        high--;
    /* What never moves needs one table, however far below the rest it lies. */
    int is_still = low <= 0;
    for (passed = 0;
         is_still && low < high - 1 && (passed += seen[low + 1 - LOWEST_LEVEL]) <= rare / 2;)
        low++;
    model->low = low, model->high = high;
    model->most_plain = CLAMP(full - 1, 0, 30);
    model->fold_from = MAX(low + 1, FIRST_PLAIN + 2);
    model->folds = MAX(MIN(high, 2 * full - UNDER) - model->fold_from, 0) >> 1;
    model->coarse = 0;
    while (table_count(model) >
           (i32)CLAMP(plane->n / PER_TABLE, 1u + (u32)model->has_trend, MOST_TABLES))
        model->coarse++;
}

static void fit_model(const Plane *plane, Model *model, Encoder *work) {
    model->shift = common_zeros(plane->residuals, plane->n);
    model->has_trend = plane->has_trend;
    if (plane->is_alone) { /* one table, of the exponent and the bit after it */
        model->by_exponent = model->phase = model->has_rows = model->has_columns = 0;
        model->base = model->folds = model->coarse = 0;
        model->width = BLOCK;
        model->most_plain = MAX(plane->exponent_at - model->shift - 1, 0);
        model->low = model->high = model->fold_from = FIRST_PLAIN + 2 * model->most_plain;
        memset(model->rows, 0, 2 * row_count(model, plane->n));
        memset(model->columns, 0, 2 * BLOCK);
    } else {
        fit_scales(plane, model, work);
        fit_tables(plane, model);
    }
    model->tables = table_count(model);
}
