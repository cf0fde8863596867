/* The groups of rans.h, VECTOR lanes at a time. The including path supplies the primitives. */

#define EACH(j) _Pragma("GCC unroll 8") for (size_t j = 0; j < vectors; j++)
#define EACH_BACKWARDS(j) _Pragma("GCC unroll 8") for (size_t j = vectors; j--;)
enum { MOST_VECTORS = MOST_LANES / VECTOR };

INLINE Words put_bits(Words state, Words bits, Words value, u16 **out) {
    /* No state is so large that adding no bits would spill it. */
    state = spill_above(state, (Ints)(state >> 1 >> (31 - bits)), (Ints){0}, out);
    return state << bits | (value & ~(~(Words){0} << bits));
}

INLINE Words put_symbol(Words state, Words code, u16 **out) {
    Ints frequency = (Ints)(code >> 16);
    state = spill_above(state, (Ints)(state >> (32 - PRECISION)), frequency - 1, out);
    /* The quotient has 21 bits, so floats miss it by one at most. */
    Floats half = __builtin_convertvector((Ints)(state >> 1), Floats);
    Floats ratio = half * (2 / __builtin_convertvector(frequency, Floats));
    Ints quotient = __builtin_convertvector(ratio, Ints);
    Ints rest = (Ints)(state - (Words)quotient * (Words)frequency);
    quotient += (rest >> 31) - ((frequency - 1 - rest) >> 31);
    return state + (Words)quotient * (Words)(SLOTS - frequency) + (code & 0xFFFF);
}

INLINE u16 *encode_groups(size_t vectors, Symbols of, size_t n, u32 *kept, u16 *out) {
    Words states[MOST_VECTORS], bits[MOST_VECTORS], codes[MOST_VECTORS];
    EACH(j) states[j] = load_words(kept + VECTOR * j);
    while (n) {
        n -= vectors * VECTOR;
        EACH(j) codes[j] = gather(of.codes, load_halves(of.symbols + n + VECTOR * j));
        Ints most = {0};
        EACH(j) most = greater(most, (Ints)(bits[j] = load_bytes(of.plain_bits + n + VECTOR * j)));
        if (any_above(most, 16))
            EACH_BACKWARDS(j) {
                Words high = (Words)greater((Ints)bits[j] - 16, (Ints){0});
                Words sizes = load_words(of.sizes + n + VECTOR * j);
                states[j] = put_bits(states[j], high, sizes >> 16, &out);
                bits[j] -= high;
            }
        if (any_above(most, 0))
            EACH_BACKWARDS(j) {
                Words sizes = load_words(of.sizes + n + VECTOR * j);
                states[j] = put_bits(states[j], bits[j], sizes, &out);
            }
        EACH_BACKWARDS(j) states[j] = put_symbol(states[j], codes[j], &out);
    }
    EACH(j) store_words(kept + VECTOR * j, states[j]);
    return out;
}

static u16 *encode_vectors(const Symbols *of, size_t n, size_t lanes, u32 *states, u16 *out) {
    if (lanes == 16)
        return encode_groups(16 / VECTOR, *of, n, states, out);
    if (lanes == 32)
        return encode_groups(32 / VECTOR, *of, n, states, out);
    return encode_groups(64 / VECTOR, *of, n, states, out);
}

INLINE Words take_bits(Words *state, Words bits, const u8 **next) {
    Words value = *state & ~(~(Words){0} << bits);
    *state = refill_words(*state >> bits, next);
    return value;
}

INLINE size_t decode_groups(size_t vectors, PlaneReader *plane, size_t n, const u16 *contexts,
                            u32 *changes) {
    Words states[MOST_VECTORS], symbols[MOST_VECTORS], bits[MOST_VECTORS], sizes[MOST_VECTORS];
    const u8 *next = plane->next, *end = plane->end;
    u32 shift = (u32)plane->model.shift;
    size_t at = 0;
    EACH(j) states[j] = load_words(plane->states + VECTOR * j);
    for (; at < n; at += vectors * VECTOR) {
        if (__builtin_expect(end - next < GROUP_BYTES, 0)) {
            plane->next = next;
            if (!make_room(plane))
                break;
            next = plane->next, end = plane->end;
        }
        for (size_t byte = 0; byte < vectors * VECTOR * plane->item; byte += 64)
            for (int i = 0; i < 3; i++)
                PREFETCH(plane->ahead[i] + at * plane->item + byte);
        Ints most = {0};
        EACH(j) {
            Words context = load_halves(contexts + at + VECTOR * j);
            symbols[j] = gather(plane->slots, (context & -(u32)SLOTS) | states[j] % SLOTS);
            bits[j] = context & 31;
        }
        EACH(j) {
            Words slot = symbols[j];
            states[j] = (slot >> 20) * (states[j] >> PRECISION) + (slot >> 9) % SLOTS;
            states[j] = refill_words(states[j], &next);
            Ints token = (Ints)(slot >> 2 & 127) - 1, extra = ((token >> 1) - 2) & (token > 7);
            Ints count = lesser(extra + (Ints)bits[j], (Ints){0} + 31) & ~(token >> 31);
            bits[j] = (Words)count;
            sizes[j] = ((Words)(token - ((extra + extra + 2) & (token > 7))) << bits[j]) + 1;
            most = greater(most, count);
        }
        if (any_above(most, 0))
            EACH(j) {
                Words low = (Words)lesser((Ints)bits[j], (Ints){0} + 16);
                sizes[j] += take_bits(states + j, low, &next);
                bits[j] -= low;
            }
        if (any_above(most, 16))
            EACH(j) sizes[j] += take_bits(states + j, bits[j], &next) << 16;
        EACH(j) {
            Words negative = (Words)((Ints)(symbols[j] << 30) >> 31);
            Words change = (((sizes[j] ^ negative) - negative) << shift) + (symbols[j] << 31);
            store_words(changes + at + VECTOR * j, change);
        }
    }
    EACH(j) store_words(plane->states + VECTOR * j, states[j]);
    plane->next = next;
    return at;
}

/* Returns how many it decoded: fewer than `n` only if the stream ends too early. */
static size_t decode_vectors(PlaneReader *plane, size_t n, const u16 *contexts, u32 *changes) {
    if (plane->model.lanes == 16)
        return decode_groups(16 / VECTOR, plane, n, contexts, changes);
    if (plane->model.lanes == 32)
        return decode_groups(32 / VECTOR, plane, n, contexts, changes);
    return decode_groups(64 / VECTOR, plane, n, contexts, changes);
}
