/* A table's frequencies. They are stored as weights: roots of counts, whose noise is even.

   A symbol is 4 * token + 2 * negative + flipped. Token 0 is a residual of zero. */

enum { MOST_WEIGHT = 255, TOKENS = SYMBOLS / 4 };

typedef struct {
    i32 tokens, flips; /* how many tokens it uses, and whether any symbol is flipped */
    i32 weights[SYMBOLS];
    u32 frequencies[SYMBOLS];
} Table;

/* What a symbol's weight is stored as the difference from. */
INLINE i32 weight_before(const Table *table, int symbol) {
    if (symbol & 2)
        return table->weights[symbol - 2];
    return symbol < 4 ? 0 : table->weights[symbol - 4];
}

INLINE int is_stored(const Table *table, int symbol) {
    return (table->flips || !(symbol & 1)) && (symbol >= 4 || !(symbol & 2));
}

/* Each used symbol gets one slot and its share of the others; the first heaviest gets the rest. */
static void share_slots(Table *table) {
    u32 total = 0, used = 0, given = 0;
    int symbols = 4 * table->tokens, heaviest = 0;
    for (int s = 0; s < symbols; s++) {
        total += (u32)(table->weights[s] * table->weights[s]);
        used += table->weights[s] > 0;
        heaviest = table->weights[s] > table->weights[heaviest] ? s : heaviest;
    }
    u32 unit = total ? ((SLOTS - used) << 20) / total : 0;
    for (int s = 0; s < symbols; s++) {
        u32 square = (u32)(table->weights[s] * table->weights[s]);
        given += table->frequencies[s] = (square > 0) + (square * unit >> 20);
    }
    table->frequencies[heaviest] += SLOTS - given;
}

/* Fills `codes` with each symbol's frequency and first slot. Returns about the bits they take. */
static float write_table(const u32 *counts, BitWriter *to, u32 *codes) {
    Table table;
    u32 total = 0, start = 0;
    table.tokens = 1, table.flips = 0;
    for (int s = 0; s < SYMBOLS; s++) {
        total += counts[s];
        table.tokens = MAX(table.tokens, counts[s] ? s / 4 + 1 : 0);
        table.flips |= counts[s] ? s & 1 : 0;
    }
    float scale = MIN(0.36f, 4.0f * SLOTS / (float)(total + 1)), bits = 0;
    put_number(to, (u32)table.tokens - 1);
    put_number(to, (u32)table.flips);
    for (int s = 0; s < 4 * table.tokens; s++) {
        i32 weight = (i32)(sqrtf((float)counts[s] * scale) + 0.5f);
        table.weights[s] = MAX(weight, counts[s] > 0);
        if (is_stored(&table, s))
            put_signed(to, table.weights[s] - weight_before(&table, s));
    }
    share_slots(&table);
    for (int s = 0; s < 4 * table.tokens; s++) {
        codes[s] = table.frequencies[s] << 16 | start;
        start += table.frequencies[s];
        bits += (float)counts[s] * (PRECISION - rough_log2((float)MAX(table.frequencies[s], 1)));
    }
    return bits;
}

/* A slot holds its symbol's frequency (12 bits), its rank in the symbol (11), the symbol (9). */
static void read_table(BitReader *source, u32 *restrict slots) {
    BitReader from = *source;
    Table table;
    table.tokens = get_number(&from, TOKENS - 1) + 1;
    table.flips = get_number(&from, 1);
    for (int s = 0; s < 4 * table.tokens; s++) {
        i32 weight = 0;
        if (is_stored(&table, s))
            weight = weight_before(&table, s) + get_signed(&from, MOST_WEIGHT);
        from.failed |= weight < 0 || weight > MOST_WEIGHT;
        table.weights[s] = CLAMP(weight, 0, MOST_WEIGHT);
    }
    share_slots(&table);
    for (int s = 0; s < 4 * table.tokens; s++) {
        u32 frequency = table.frequencies[s], first = frequency << 20 | (u32)s;
        for (u32 rank = 0; rank < frequency; rank++)
            slots[rank] = first + (rank << 9);
        slots += frequency;
    }
    *source = from;
}
