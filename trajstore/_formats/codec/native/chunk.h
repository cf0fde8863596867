/* A whole chunk: its method, and its one or two planes. */

/* Its first byte is the number of bases, plus BOUNDED; or STORED. */
enum { BOUNDED = 4, STORED = 8 };

INLINE u8 *put(u8 *out, const void *from, size_t size) {
    return (u8 *)memcpy(out, from, size) + size;
}

static u8 *write_exact(const Method *method, const Values *of, Plane *plane, Encoder *work,
                       u8 *out) {
    size_t n = plane->n;
    i32 *low = work->residuals + (of->kind == F64 ? n : 0);
    if (!method->bases)
        out = put(out, &method->reference, 4);
    for (size_t at = 0; at < n; at += BLOCK) {
        Values block = part_of(of, at, MIN(BLOCK, n - at));
        exact_residuals(method, &block, MIN(BLOCK, n - at), plane->residuals + at, low + at,
                        plane->sides + at);
    }
    plane->exponent_at = exponent_at(of->kind);
    plane->is_alone = !method->bases;
    if (of->kind != F64)
        return write_plane(plane, work, out);
    for (size_t i = 0; i < n; i++)
        work->low_sides[i] = plane->sides[i] & (u16)~FLIPPED;
    Plane second = {low, work->low_sides, n, plane->row_length, plane->first_element, 0, 0};
    return write_plane(&second, work, write_plane(plane, work, out));
}

static u8 *write_bounded(const Method *method, const Values *of, Plane *plane, Encoder *work,
                         u8 *out) {
    float step = (float)method->step;
    u8 *list = out + 8, *end = list;
    for (size_t at = 0; at < plane->n; at += BLOCK) {
        size_t count = MIN(BLOCK, plane->n - at);
        Values block = part_of(of, at, count);
        end = quantize(method, &block, count, plane->residuals + at, plane->sides + at, end);
    }
    u32 listed = (u32)((size_t)(end - list) / item_size(of->kind));
    put(put(out, &step, 4), &listed, 4);
    return write_plane(plane, work, end);
}

static size_t encode_chunk(const Values *of, Encoder *work, u8 *chunk, int *bases_used) {
    Method method = choose_method(of);
    size_t n = of->size / item_size(of->kind);
    Plane plane = {work->residuals, work->sides, n, of->row_length, of->first_element, 0, 0};
    u8 *out = work->out;
    *out++ = (u8)(method.bases + (method.is_bounded ? BOUNDED : 0));
    if (method.bases == 2)
        out = put(out, &method.factor, 4);
    out = (method.is_bounded ? write_bounded : write_exact)(&method, of, &plane, work, out);
    size_t length = (size_t)(out - work->out);
    if (length <= of->size) {
        *bases_used = method.bases;
        memcpy(chunk, work->out, length);
        return length;
    }
    *bases_used = 0;
    *chunk = STORED;
    memcpy(chunk + 1, of->data, of->size);
    return of->size + 1;
}

static const char *decode_chunk(const Values *to, const u8 *chunk, size_t length,
                                PlaneReader *planes) {
    static const char *const too_short = "the chunk ends too early";
    const u8 *end = chunk + length;
    size_t item = item_size(to->kind), n = to->size / item;
    if (!length)
        return too_short;
    int first = *chunk++;
    if (first == STORED) {
        if (length <= to->size)
            return too_short;
        memcpy(to->data, chunk, to->size);
        return NULL;
    }
    Method method = {.bases = first & 3, .is_bounded = first >> 2};
    int at_hand = !to->last ? 0 : to->before && (to->kind >= F32 || method.is_bounded) ? 2 : 1;
    if (first > STORED || method.bases > at_hand || (method.is_bounded && to->kind <= E5))
        return "its method is impossible here";
    if (end - chunk < 4 * (method.bases == 2) + (method.is_bounded ? 8 : 4 * !method.bases))
        return too_short;
    if (method.bases == 2)
        method.factor = as_float(read32(chunk)), chunk += 4;
    const u8 *list = chunk;
    if (method.is_bounded) {
        method.step = as_float(read32(chunk));
        size_t listed = read32(chunk + 4);
        list = chunk + 8;
        if (!(method.step >= 0x1p-64 && method.step <= 0x1p104))
            return "its step is impossible";
        if (listed > (size_t)(end - list) / item)
            return too_short;
        chunk = list + listed * item;
    } else if (!method.bases) {
        method.reference = read32(chunk) & ~SIGN, list = chunk += 4;
    }
    const u8 *list_end = chunk;
    int count = to->kind == F64 && !method.is_bounded ? 2 : 1;
    for (int i = 0; i < count; i++)
        if (!(chunk = open_plane(planes + i, n, chunk, end)))
            return "a plane's header is malformed";

    for (size_t at = 0; at < n; at += BLOCK) {
        Guesses guess;
        u16 sides[BLOCK];
        u32 changes[2][BLOCK];
        size_t size = MIN(BLOCK, n - at);
        Values block = part_of(to, at, size);
        (method.is_bounded ? guess_near : guess_exact)(&method, &block, size, &guess, sides);
        Values next = part_of(to, MIN(at + BLOCK, n - size), size);
        planes->ahead[0] = next.data, planes->ahead[1] = method.bases ? next.last : next.data;
        planes->ahead[2] = method.bases == 2 ? next.before : next.data;
        planes->item = item;
        for (int i = 0; i < count; i++)
            if (!read_changes(planes + i, at, size, sides, changes[i]))
                return too_short;
        if (!method.is_bounded)
            apply_exact(&method, &block, size, &guess, changes[0], changes[1]);
        else if (!(list = apply_steps(&method, &block, size, &guess, changes[0], list, list_end)))
            return "it lists too few elements";
    }
    int is_whole = list == list_end && is_used_up(planes) && is_used_up(planes + count - 1);
    return is_whole ? NULL : "its stream does not end with its elements";
}
