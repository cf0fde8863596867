/* Each element's level: twice the base-2 logarithm of the residual that is expected there.

   It is a row's scale plus a column's, less the guess's exponent. The level says how many low bits
   are stored plainly, and which table codes the rest. */

enum {
    FIRST_PLAIN = 2,
    LOWEST_LEVEL = -16,
    HIGHEST_LEVEL = 79,
    MOST_SCALE = 127,
    MOST_BASE = 8192
};

INLINE size_t row_count(const Model *model, size_t n) {
    return (n + (size_t)model->phase + (size_t)model->width - 1) / (size_t)model->width;
}

INLINE int table_count(const Model *model) {
    int folds = CLAMP((model->high - model->fold_from) >> 1, 0, model->folds);
    int top = MAX(model->high - 2 * folds, MIN(model->high, model->fold_from + 1));
    return (((top - model->low) >> model->coarse) + 1) << model->has_trend;
}

static void find_levels(const Model *model, size_t first, size_t n, const u16 *restrict sides,
                        i16 *restrict levels) {
    size_t width = (size_t)model->width, place = first + (size_t)model->phase;
    size_t row = place / width, column = place % width;
    u16 mask = model->by_exponent ? EXPONENT | ZERO_GUESS : ZERO_GUESS;
    for (size_t at = 0; at < n; row++, column = 0) {
        size_t count = MIN(width - column, n - at);
        const i16 *restrict columns = model->columns + column;
        i16 scale = (i16)(model->base + model->rows[row]);
        for (size_t i = 0; i < count; i++)
            levels[at + i] = (i16)(scale + columns[i] - (sides[at + i] & mask));
        at += count;
    }
}

/* A context is a table's first slot, plus the number of plain bits. */
static void find_contexts(const Model *model, size_t first, size_t n, const u16 *restrict sides,
                          u16 *restrict contexts) {
    i16 levels[BLOCK], low = (i16)model->low, high = (i16)model->high;
    i16 from = (i16)model->fold_from, folded = (i16)(2 * model->folds);
    i16 most = (i16)model->most_plain;
    u16 to_slot = (u16)(SLOTS >> model->coarse);
    find_levels(model, first, n, sides, levels);
    for (size_t i = 0; i < n; i++) {
        i16 level = MAX(levels[i], low);
        level = MIN(level, high);
        i16 plain = (i16)((i16)(level - FIRST_PLAIN) >> 1), fold = (i16)((level - from) & ~1);
        plain = MAX(plain, (i16)0), fold = MAX(fold, (i16)0);
        plain = MIN(plain, most), fold = MIN(fold, folded);
        contexts[i] = (u16)(((u16)((level - low - fold) * to_slot) & -SLOTS) | plain);
    }
    u16 second_half = (u16)(model->tables / 2 * SLOTS);
    if (model->has_trend)
        for (size_t i = 0; i < n; i++)
            contexts[i] = (u16)(contexts[i] + (u16)(sides[i] / MOVED % 2) * second_half);
}

static void write_model(const Model *model, size_t n, BitWriter *to) {
    i32 fields[] = {model->shift,
                    model->by_exponent,
                    model->width - LEAST_WIDTH,
                    model->phase,
                    model->has_rows,
                    model->has_columns,
                    model->low - LOWEST_LEVEL,
                    model->high - model->low,
                    model->fold_from - model->low,
                    model->folds,
                    model->coarse,
                    model->most_plain};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        put_number(to, (u32)fields[i]);
    put_signed(to, model->base);
    for (size_t i = 0; model->has_rows && i < row_count(model, n); i++)
        put_signed(to, model->rows[i]);
    for (i32 i = 0; model->has_columns && i < model->width; i++)
        put_signed(to, model->columns[i]);
}

static void read_scales(BitReader *source, int present, i16 *scales, size_t count) {
    BitReader from = *source;
    if (!present)
        memset(scales, 0, 2 * count);
    for (size_t i = 0; present && i < count; i++)
        scales[i] = (i16)get_signed(&from, MOST_SCALE);
    *source = from;
}

static void read_model(Model *model, size_t n, BitReader *from) {
    model->shift = get_number(from, 31);
    model->by_exponent = get_number(from, 1);
    model->width = LEAST_WIDTH + get_number(from, MOST_COLUMNS - LEAST_WIDTH);
    model->phase = get_number(from, model->width - 1);
    model->has_rows = get_number(from, 1);
    model->has_columns = get_number(from, 1);
    model->low = LOWEST_LEVEL + get_number(from, HIGHEST_LEVEL - LOWEST_LEVEL);
    model->high = model->low + get_number(from, HIGHEST_LEVEL - model->low);
    model->fold_from = model->low + get_number(from, 127);
    model->folds = get_number(from, 63);
    model->coarse = get_number(from, 7);
    model->most_plain = get_number(from, 30);
    model->base = get_signed(from, MOST_BASE);
    model->tables = table_count(model);
    from->failed |= model->tables > MOST_TABLES;
    read_scales(from, model->has_rows, model->rows, row_count(model, n));
    read_scales(from, model->has_columns, model->columns, (size_t)model->width);
}
