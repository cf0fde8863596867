/* A chunk in which few elements changed: their places, and how far each moved.

   An update is lost in rounding unless the element is small, so the small ones change far more
   often. The elements are therefore sorted into bands by exponent, and a place is counted among
   the members of its band. The last band has most of the elements, and is counted among all. */

INLINE i32 top_exponent(int kind) {
    return (i32)(~SIGN >> exponent_at(kind));
}

INLINE void take_differences(int kind, const Values *of, SparseWork *restrict work) {
    for (size_t i = 0; i < work->count; i++) {
        u32 old = load_word(kind, of->last, work->places[i]);
        work->differences[i] = (i32)(load_word(kind, of->data, work->places[i]) - old);
        work->exponents[i] = (u8)((old & ~SIGN) >> exponent_at(kind));
    }
}

/* Gives each band about as many changes as the others. */
static void choose_bands(const SparseWork *work, i32 *ends) {
    u32 seen[256] = {0};
    for (size_t i = 0; i < work->count; i++)
        seen[work->exponents[i]]++;
    size_t below = 0;
    for (i32 band = 0, end = 0; band < BANDS - 1; ends[band++] = end)
        while (BANDS * (2 * below + seen[end]) < 2 * work->count * (size_t)(band + 1))
            below += seen[end++];
}

/* Copies one band's changes into `ranks`, still as places, and `moves`. Returns how many. */
static size_t gather_band(SparseWork *restrict work, i32 from, i32 to, size_t first) {
    size_t next = first;
    for (size_t i = 0; i < work->count; i++) {
        work->ranks[next] = work->places[i], work->moves[next] = work->differences[i];
        next += (u32)(work->exponents[i] - from) < (u32)(to - from);
    }
    return next - first;
}

/* About what it takes to tell `count` of `total` places, apart from what is alike for any total. */
INLINE float place_bits(size_t count, size_t total) {
    return count ? (float)count * rough_log2((float)total / (float)count) : 0;
}

/* Fills `ranks` and `moves`, band after band. Returns about the bits that the bands save. */
static float sort_into_bands(const Values *of, const i32 *ends, size_t *counts, SparseWork *work) {
    size_t n = of->size / item_size(of->kind), first = 0;
    float saved = place_bits(work->count, n);
    if (ends[BANDS - 2])
        find_members(of, ends, work);
    for (int band = 0; band < BANDS; first += counts[band++]) {
        int is_last = band == BANDS - 1;
        size_t count =
            gather_band(work, band ? ends[band - 1] : 0, is_last ? 256 : ends[band], first);
        size_t members = is_last || !count ? n
                                           : places_to_ranks(work->members[band], n, work->before,
                                                             work->ranks + first, count);
        saved -= place_bits(counts[band] = count, members);
    }
    return saved;
}

INLINE void to_gaps(u32 *numbers, size_t count) {
    for (size_t i = count; i-- > 1;)
        numbers[i] -= numbers[i - 1] + 1;
}

/* False unless all come to lie below `limit`. */
INLINE int from_gaps(u32 *numbers, size_t count, size_t limit) {
    u64 next = 0;
    for (size_t i = 0; i < count; i++)
        numbers[i] = (u32)(next += numbers[i]), next++;
    return next <= limit;
}

/* Most elements move by one. Returns how many moved further. */
static size_t put_moves(BitWriter *to, const i32 *moves, size_t count, int shift,
                        SparseWork *work) {
    size_t far = 0;
    for (size_t at = 0; at < count; at += 32) {
        u32 signs = 0;
        for (size_t i = at; i < MIN(at + 32, count); i++) {
            u32 size = magnitude(moves[i]) >> shift;
            work->far_places[far] = (u32)i, work->far_sizes[far] = size - 2, far += size > 1;
            signs |= (u32)moves[i] >> 31 << (i - at);
        }
        put_plain(to, signs, (int)MIN(32, count - at));
    }
    put_number(to, (u32)far);
    to_gaps(work->far_places, far);
    put_list(to, work->far_places, far);
    put_list(to, work->far_sizes, far);
    return far;
}

/* Whether many changes lie right below another, as when only some columns are trained. */
static int is_in_columns(const SparseWork *work, size_t row_length) {
    size_t repeats = 0, looked_at = MIN(work->count, 256);
    for (size_t i = 0, above = 0; i < looked_at; i++) {
        while (work->places[above] + row_length < work->places[i])
            above++;
        repeats += work->places[above] + row_length == work->places[i];
    }
    return 4 * repeats > looked_at;
}

/* Writes the changes that `find_changes` has listed, and returns the end of that. They
   `are_scattered` unless they have a pattern, or many move far, which a plane may code better. */
static u8 *write_sparse(const Values *of, SparseWork *work, u8 *out, int *are_scattered) {
    enum { LEAST_SAVING = 48 }; /* bits: what the bands' own fields take */
    enum { FEW = 256 };         /* with one in so many, a plane spends more on their places */
    i32 ends[BANDS - 1] = {0};
    size_t counts[BANDS], first = 0, far = 0;
    BY_KIND(of->kind, take_differences, of, work)
    if (work->count >= 4 * BANDS)
        choose_bands(work, ends);
    if (sort_into_bands(of, ends, counts, work) < LEAST_SAVING && ends[BANDS - 2])
        sort_into_bands(of, memset(ends, 0, sizeof ends), counts, work);

    BitWriter to = {out, 0, 0};
    int shift = common_zeros(work->differences, work->count), has_runs = 0;
    put_number(&to, (u32)shift);
    for (int band = 0; band < BANDS - 1; band++)
        put_number(&to, (u32)(ends[band] - (band ? ends[band - 1] : 0)));
    for (int band = 0; band < BANDS; first += counts[band++]) {
        put_number(&to, (u32)counts[band]);
        to_gaps(work->ranks + first, counts[band]);
        has_runs = put_list(&to, work->ranks + first, counts[band]);
        if (counts[band])
            far += put_moves(&to, work->moves + first, counts[band], shift, work);
    }
    int are_few = work->count <= of->size / item_size(of->kind) / FEW;
    *are_scattered =
        !has_runs && (are_few || 3 * far <= work->count) && !is_in_columns(work, of->row_length);
    return end_bits(&to);
}

static int get_moves(BitReader *from, size_t count, int shift, SparseWork *work) {
    size_t signs_at = from->at;
    if (count > 8 * from->size - signs_at)
        return 0;
    from->at += count;
    size_t far = (size_t)get_number(from, (i32)count);
    if (!get_list(from, work->far_places, far) || !get_list(from, work->far_sizes, far) ||
        !from_gaps(work->far_places, far, count))
        return 0;
    u32 *restrict moves = (u32 *)work->moves;
    for (size_t at = 0; at < count; at += 32) {
        u32 signs = (u32)peek(from, signs_at + at);
        for (u32 i = 0; i < 32; i++) /* there is room past the end */
            moves[at + i] = (1 - (signs >> i << 1 & 2)) << shift;
    }
    for (size_t i = 0; i < far; i++)
        moves[work->far_places[i]] *= work->far_sizes[i] + 2;
    return 1;
}

INLINE void apply_moves(int kind, u8 *data, const SparseWork *restrict work, size_t count) {
    for (size_t i = 0; i < count; i++) {
        u32 place = work->ranks[i];
        store_word(kind, data, place, load_word(kind, data, place) + (u32)work->moves[i]);
    }
}

/* The values may take the very place of their base. False if the chunk is malformed. */
static int read_sparse(const Values *to, const u8 *chunk, size_t length, SparseWork *work) {
    BitReader from = {chunk, length, 0, 0};
    size_t n = to->size / item_size(to->kind);
    i32 ends[BANDS - 1], end = 0;
    int shift = get_number(&from, 31);
    for (int band = 0; band < BANDS - 1; band++)
        ends[band] = end += get_number(&from, top_exponent(to->kind) - end);
    if (end)
        find_members(to, ends, work);
    if (to->data != to->last)
        memcpy(to->data, to->last, to->size);
    for (int band = 0; band < BANDS; band++) {
        int is_last = band == BANDS - 1;
        size_t count = (size_t)get_number(&from, is_last || end ? (i32)(n / FULLEST_BAND) : 0);
        if (!get_list(&from, work->ranks, count) || !from_gaps(work->ranks, count, n) ||
            (!is_last && !ranks_to_places(work->members[band], n, work->ranks, count)) ||
            (count && !get_moves(&from, count, shift, work)))
            return 0;
        BY_KIND(to->kind, apply_moves, to->data, work, count)
    }
    return 1;
}
