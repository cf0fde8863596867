/* A whole chunk: its method, and its one or two planes or its few changes. */

/* A plane's header and lanes take about this much, however little it holds. */
enum { PLANE_BYTES = 160 };

INLINE u8 *put(u8 *out, const void *from, size_t size) {
    return (u8 *)memcpy(out, from, size) + size;
}

/* Uses the trend that the sides tell of only if it saves more than its tables cost. */
static void weigh_trend(Plane *plane) {
    enum { TABLE_BITS = 300 };
    plane->has_trend = plane->has_trend &&
                       trend_information(plane->n, plane->sides, plane->residuals) > TABLE_BITS;
    if (plane->has_trend)
        turn_residuals(plane->n, plane->sides, (u32 *)plane->residuals);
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
        if (method->has_trend)
            note_trend(method, &block, MIN(BLOCK, n - at), plane->sides + at);
    }
    weigh_trend(plane);
    plane->exponent_at = exponent_at(of->kind);
    plane->is_alone = !method->bases;
    if (of->kind != F64)
        return write_plane(plane, work, out);
    for (size_t i = 0; i < n; i++)
        work->low_sides[i] = plane->sides[i] & (u16)~FLIPPED;
    Plane second = {low, work->low_sides, n, plane->row_length, plane->first_element, 0, 0, 0};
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
        if (method->has_trend)
            note_trend(method, &block, count, plane->sides + at);
    }
    weigh_trend(plane);
    u32 listed = (u32)((size_t)(end - list) / item_size(of->kind));
    put(put(out, &step, 4), &listed, 4);
    return write_plane(plane, work, end);
}

/* Into the encoder's own buffer. Returns the length. */
static size_t write_planes(const Method *method, const Values *of, Encoder *work) {
    size_t n = of->size / item_size(of->kind);
    Plane plane = {work->residuals,   work->sides, n, of->row_length,
                   of->first_element, 0,           0, method->has_trend};
    u8 *out = work->out + 1;
    if (method->bases == 2)
        out = put(out, &method->factor, 4);
    out = (method->is_bounded ? write_bounded : write_exact)(method, of, &plane, work, out);
    work->out[0] =
        (u8)(method->bases + BOUNDED * method->is_bounded + WITH_TREND * plane.has_trend);
    return (size_t)(out - work->out);
}

static size_t encode_chunk(const Values *of, Encoder *work, u8 *chunk, int *bases_used) {
    int is_exact = !(of->allowed > 0), are_scattered;
    Method method = is_exact ? (Method){0} : choose_method(of);
    size_t best = of->size + 1, length;
    work->has_changes =
        of->last && of->kind != F64 && !method.is_bounded && find_changes(of, &work->sparse);
    if (work->has_changes) {
        work->out[0] = SPARSE;
        length =
            (size_t)(write_sparse(of, &work->sparse, work->out + 1, &are_scattered) - work->out);
        if (length < best) {
            memcpy(chunk, work->out, best = length), *bases_used = 1;
            if (are_scattered || length < PLANE_BYTES)
                return length;
        }
    }
    if (is_exact)
        method = choose_method(of);
    if ((length = write_planes(&method, of, work)) < best) {
        memcpy(chunk, work->out, best = length);
        *bases_used = *chunk & WITH_TREND ? 2 : method.bases;
    } else if (best > of->size) {
        *chunk = STORED, *bases_used = 0;
        memcpy(chunk + 1, of->data, of->size);
    }
    return best;
}

static const char *decode_chunk(const Values *to, const u8 *chunk, size_t length, Decoder *work) {
    static const char *const impossible = "its method is impossible here";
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
    if (first == SPARSE && (!to->last || to->kind == F64))
        return impossible;
    if (first == SPARSE)
        return read_sparse(to, chunk, length - 1, &work->sparse) ? NULL
                                                                 : "its changes are malformed";
    Method method = {.bases = first & 3, .is_bounded = first >> 2 & 1, .has_trend = first >> 4 & 1};
    int at_hand = !to->last ? 0 : to->before && (to->kind >= F32 || method.is_bounded) ? 2 : 1;
    if ((first & ~WITH_TREND) > STORED - 1 || method.bases > at_hand ||
        (method.is_bounded && to->kind <= E5) ||
        (method.has_trend && (!method.bases || !to->before || to->kind == F64)))
        return impossible;
    PlaneReader *planes = work->planes;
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
        if (!(chunk = open_plane(planes + i, n, method.has_trend, chunk, end)))
            return "a plane's header is malformed";

    for (size_t at = 0; at < n; at += BLOCK) {
        Guesses guess;
        u16 sides[BLOCK];
        u32 changes[2][BLOCK];
        size_t size = MIN(BLOCK, n - at);
        Values block = part_of(to, at, size);
        (method.is_bounded ? guess_near : guess_exact)(&method, &block, size, &guess, sides);
        if (method.has_trend)
            note_trend(&method, &block, size, sides);
        Values next = part_of(to, MIN(at + BLOCK, n - size), size);
        planes->ahead[0] = next.data, planes->ahead[1] = method.bases ? next.last : next.data;
        planes->ahead[2] = method.bases == 2 || method.has_trend ? next.before : next.data;
        planes->item = item;
        for (int i = 0; i < count; i++)
            if (!read_changes(planes + i, at, size, sides, changes[i]))
                return too_short;
        if (method.has_trend)
            turn_residuals(size, sides, changes[0]);
        if (!method.is_bounded)
            apply_exact(&method, &block, size, &guess, changes[0], changes[1]);
        else if (!(list = apply_steps(&method, &block, size, &guess, changes[0], list, list_end)))
            return "it lists too few elements";
    }
    int is_whole = list == list_end && is_used_up(planes) && is_used_up(planes + count - 1);
    return is_whole ? NULL : "its stream does not end with its elements";
}
