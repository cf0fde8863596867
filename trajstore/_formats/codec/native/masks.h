/* A bit for each element of a chunk: finding those that changed or are small, at memory speed. */

enum { GROUP = 64 }; /* elements to a word of a mask */

#ifndef VECTOR
/* Each flag is 0 or 255. The product gathers a bit of each of eight bytes. */
INLINE u64 pack_flags(const u8 *flags) {
    u64 mask = 0;
    for (int i = 0; i < GROUP; i += 8)
        mask |= (read64(flags + i) & 0x0101010101010101u) * 0x0102040810204080u >> 56 << i;
    return mask;
}

INLINE int place_of_one(u64 word, u32 rank) {
    while (rank--)
        word &= word - 1;
    return trailing_zeros64(word);
}
#else
INLINE int place_of_one(u64 word, u32 rank) {
    return trailing_zeros64(_pdep_u64((u64)1 << rank, word));
}
#endif

/* Both compare in the elements' own width, so that a vector holds as many as it can. */
INLINE u64 differing(int kind, const u8 *a, const u8 *b, size_t n) {
    u8 flags[GROUP] = {0};
    KEEP_LOOP for (size_t i = 0; i < n; i++) {
        int differs = kind <= E5     ? a[i] != b[i]
                      : kind <= BF16 ? read16(a + 2 * i) != read16(b + 2 * i)
                                     : read32(a + 4 * i) != read32(b + 4 * i);
        flags[i] = (u8)-differs;
    }
    return pack_flags(flags);
}

INLINE u64 smaller(int kind, const u8 *data, size_t n, u32 limit) {
    u8 flags[GROUP] = {0};
    KEEP_LOOP for (size_t i = 0; i < n; i++) {
        int is_smaller = kind <= E5     ? (int8_t)(data[i] & 0x7F) < (int8_t)(limit >> 24)
                         : kind <= BF16 ? (i16)(read16(data + 2 * i) & 0x7FFF) < (i16)(limit >> 16)
                                        : (i32)(read32(data + 4 * i) & ~SIGN) < (i32)limit;
        flags[i] = (u8)-is_smaller;
    }
    return pack_flags(flags);
}

/* Far enough ahead to hide the memory's delay, also across the ends of its pages. */
INLINE void fetch_ahead(int kind, const u8 *group) {
    for (size_t byte = 0; byte < GROUP * item_size(kind); byte += 64)
        PREFETCH((const void *)((uintptr_t)group + 4096 + byte));
}

INLINE void mark_changes(int kind, const u8 *a, const u8 *b, size_t n, u64 *restrict mask) {
    size_t item = item_size(kind), at = 0;
    for (; at + GROUP <= n; at += GROUP) {
        fetch_ahead(kind, a + at * item), fetch_ahead(kind, b + at * item);
        *mask++ = differing(kind, a + at * item, b + at * item, GROUP);
    }
    if (at < n)
        *mask = differing(kind, a + at * item, b + at * item, n - at);
}

/* Lists the places of the elements that differ from the newer base. It returns false if more than
   one in `MOST_SPARSE` do, or as soon as the start of the chunk makes that likely. */
static int find_changes(const Values *of, SparseWork *work) {
    size_t n = of->size / item_size(of->kind), count = 0;
    for (size_t at = 0; at < n; at += BLOCK) {
        u64 mask[BLOCK / GROUP];
        size_t size = MIN(BLOCK, n - at);
        size_t most = MIN(n / MOST_SPARSE, n / (4 * MOST_SPARSE) + (at + size) / 4);
        Values block = part_of(of, at, size);
        BY_KIND(of->kind, mark_changes, block.data, block.last, size, mask)
        for (size_t group = 0; group * GROUP < size; group++) {
            /* Most words have none or one. A branch on which would often be guessed wrong. */
            u64 word = mask[group];
            do {
                size_t place = at + group * GROUP + (size_t)trailing_zeros64(word | SIGN64);
                work->places[count] = (u32)place, count += word != 0;
            } while (word &= word - 1);
            if (count > most)
                return 0;
        }
    }
    work->count = count;
    return 1;
}

INLINE void mark_group(int kind, const u8 *data, size_t n, const u32 *limits, size_t group,
                       SparseWork *restrict work) {
    u64 taken = 0;
    for (int band = 0; band < BANDS - 1; band++) {
        u64 word = smaller(kind, data, n, limits[band]);
        work->members[band][group] = word & ~taken, taken |= word;
    }
}

INLINE void mark_members(int kind, const u8 *data, size_t n, const u32 *restrict limits,
                         SparseWork *restrict work) {
    size_t group = 0, step = GROUP * item_size(kind);
    for (; group < n / GROUP; group++, data += step)
        fetch_ahead(kind, data), mark_group(kind, data, GROUP, limits, group, work);
    if (n % GROUP)
        mark_group(kind, data, n % GROUP, limits, group, work);
}

/* Marks the members of each band but the last. `exponents` has where each of those ends. */
static void find_members(const Values *of, const i32 *exponents, SparseWork *work) {
    u32 limits[BANDS - 1];
    for (int band = 0; band < BANDS - 1; band++)
        limits[band] = (u32)exponents[band] << exponent_at(of->kind);
    BY_KIND(of->kind, mark_members, of->last, of->size / item_size(of->kind), limits, work)
}

/* Turns ascending places of members into how many members come before each. Returns how many
   there are in all. */
static size_t places_to_ranks(const u64 *mask, size_t n, u32 *restrict before,
                              u32 *restrict numbers, size_t count) {
    u32 total = 0;
    for (size_t group = 0; group * GROUP < n; group++)
        before[group] = total, total += count_ones(mask[group]);
    for (size_t i = 0; i < count; i++) {
        u32 group = numbers[i] / GROUP;
        numbers[i] = before[group] + count_ones(mask[group] & (((u64)1 << numbers[i] % GROUP) - 1));
    }
    return total;
}

/* The reverse. False if there are too few members. */
static int ranks_to_places(const u64 *mask, size_t n, u32 *restrict numbers, size_t count) {
    size_t group = 0, groups = (n + GROUP - 1) / GROUP;
    u32 before = 0, through = count ? count_ones(mask[0]) : 0;
    for (size_t i = 0; i < count; i++) {
        while (through <= numbers[i]) {
            if (++group == groups)
                return 0;
            before = through, through += count_ones(mask[group]);
        }
        numbers[i] = (u32)(group * GROUP) + (u32)place_of_one(mask[group], numbers[i] - before);
    }
    return 1;
}
