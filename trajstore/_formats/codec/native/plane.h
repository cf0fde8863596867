/* A plane: one signed residual and one flag for each element, as a model, tables and a stream. */

enum { PER_LANE = 1000 }; /* bytes of stream */

/* Overwrites each residual with its size less one, and each side with its symbol. */
static void make_symbols(size_t n, int shift, const u16 *restrict contexts, i32 *restrict residuals,
                         u16 *restrict sides, u8 *restrict plain_bits) {
    u32 both[BLOCK];
    for (size_t i = 0; i < n; i++) {
        i32 residual = residuals[i] >> shift, context = contexts[i], plain = context & 31;
        u32 size = (magnitude(residual) - 1) & ~SIGN, lead = size >> plain;
        i32 extra = whole_log2(lead) - 1;
        extra = lead < 8 ? 0 : extra;
        u32 token = (lead >> extra) + (lead < 8 ? 1 : 2 * (u32)extra + 3);
        u32 symbol = 4 * token + ((u32)residual >> 31 << 1) + ((u32)(plain + extra) << 16);
        both[i] = residual ? symbol : 0;
        residuals[i] = (i32)size;
    }
    for (size_t i = 0; i < n; i++) {
        sides[i] = (u16)((sides[i] & FLIPPED) + (u16)both[i] + contexts[i] / SLOTS * SYMBOLS);
        plain_bits[i] = (u8)(both[i] >> 16);
    }
}

/* In four parts, since a run of one symbol would wait on one counter. */
static void count_symbols(const u16 *symbols, size_t n, Encoder *work) {
    size_t i = 0;
    for (; i + 4 <= n; i += 4) {
        u64 four = read64(symbols + i);
        work->counts[0][(u16)four]++;
        work->counts[1][(u16)(four >> 16)]++;
        work->counts[2][(u16)(four >> 32)]++;
        work->counts[3][four >> 48]++;
    }
    for (; i < n; i++)
        work->counts[0][symbols[i]]++;
}

/* Each lane costs three bytes, and more of them are faster. */
INLINE i32 lanes_for(size_t n, float bits) {
    i32 lanes = n >= 65536 ? 32 : n >= 1024 ? 16 : 4;
    while (lanes < MOST_LANES && bits > 8.0f * PER_LANE * 2 * (float)lanes)
        lanes *= 2;
    return lanes;
}

/* Uses up the plane. Returns the end of what it wrote. */
static u8 *write_plane(const Plane *plane, Encoder *work, u8 *out) {
    Model *model = &work->model;
    fit_model(plane, model, work);
    size_t n = plane->n, symbols = (size_t)model->tables * SYMBOLS;
    u32 plain_bits = 0;
    for (int part = 0; part < 4; part++)
        memset(work->counts[part], 0, 4 * symbols);
    for (size_t at = 0; at < n; at += BLOCK) {
        u16 contexts[BLOCK];
        size_t count = MIN(BLOCK, n - at);
        find_contexts(model, at, count, plane->sides + at, contexts);
        make_symbols(count, model->shift, contexts, plane->residuals + at, plane->sides + at,
                     work->plain_bits + at);
        count_symbols(plane->sides + at, count, work);
        for (size_t i = 0; i < count; i++)
            plain_bits += work->plain_bits[at + i];
    }
    for (size_t s = 0; s < symbols; s++)
        work->counts[0][s] += work->counts[1][s] + work->counts[2][s] + work->counts[3][s];

    BitWriter header = {out, 0, 0};
    float bits = (float)plain_bits;
    write_model(model, n, &header);
    for (size_t s = 0; s < symbols; s += SYMBOLS)
        bits += write_table(work->counts[0] + s, &header, work->codes + s);

    Symbols all = {plane->sides, (const u32 *)plane->residuals, work->plain_bits, work->codes};
    size_t lanes = (size_t)lanes_for(n, bits);
    u32 states[MOST_LANES];
    u16 *end = work->words + 3 * n + 32, *start = encode_symbols(&all, n, lanes, states, end);
    size_t words = (size_t)(end - start);
    put_number(&header, (u32)whole_log2((u32)lanes));
    put_number(&header, (u32)words);
    out = end_bits(&header);
    memcpy(out, states, 4 * lanes);
    memcpy(out + 4 * lanes, start, 2 * words);
    return out + 4 * lanes + 2 * words;
}

/* Returns the end of the plane's bytes, or NULL if they are malformed. */
static const u8 *open_plane(PlaneReader *plane, size_t n, int has_trend, const u8 *data,
                            const u8 *end) {
    plane->model.has_trend = has_trend;
    BitReader header = {data, (size_t)(end - data), 0, 0};
    read_model(&plane->model, n, &header);
    for (i32 table = 0; table < plane->model.tables && !header.failed; table++)
        read_table(&header, plane->slots + table * SLOTS);
    plane->model.lanes = 1 << get_number(&header, 6);
    size_t states = 4 * (size_t)plane->model.lanes;
    size_t words = 2 * (size_t)get_number(&header, 3 * (i32)n);
    data += (header.at + 7) / 8;
    if (header.failed || (size_t)(end - data) < states + words)
        return NULL;
    memcpy(plane->states, data, states);
    plane->next = data + states;
    plane->in_tail = 0, plane->item = 0;
    return plane->end = plane->next + words;
}

static int read_changes(PlaneReader *plane, size_t first, size_t n, const u16 *sides, u32 *out) {
    u16 contexts[BLOCK];
    find_contexts(&plane->model, first, n, sides, contexts);
    return decode_symbols(plane, n, contexts, out);
}

/* Decoding has undone the encoding only if all is back at its start. */
static int is_used_up(const PlaneReader *plane) {
    int all = plane->next == plane->end;
    for (i32 lane = 0; lane < plane->model.lanes; lane++)
        all &= plane->states[lane] == LEAST_STATE;
    return all;
}
