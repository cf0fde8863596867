/* Interleaved rANS, with 32-bit states and 16-bit words. Element i belongs to lane i mod `lanes`.

   For each group of one element a lane, the decoder takes all symbols, then up to 16 plain bits of
   each, then their other plain bits. The encoder goes backwards. */

enum { LEAST_STATE = 1 << 16, GROUP_BYTES = 6 * MOST_LANES + 32 };

typedef struct {
    const u16 *symbols; /* each counted from the first table's first */
    const u32 *sizes;   /* whose lowest bits are the plain ones */
    const u8 *plain_bits;
    const u32 *codes;
} Symbols;

INLINE u16 *spill(u32 *state, int is_full, u16 *out) {
    out[-1] = (u16)*state;
    *state >>= is_full ? 16 : 0;
    return out - is_full;
}

static u16 *encode_group(const Symbols *of, size_t first, size_t n, u32 *states, u16 *out) {
    u32 any = 0;
    for (size_t i = 0; i < n; i++)
        any = MAX(any, of->plain_bits[first + i]);
    for (int skipped = any > 16 ? 16 : any ? 0 : -1; skipped >= 0; skipped -= 16)
        for (size_t i = n; i--;) {
            int bits = CLAMP(of->plain_bits[first + i] - skipped, 0, 16);
            out = spill(states + i, states[i] >> 1 >> (31 - bits) != 0, out);
            states[i] = states[i] << bits | (of->sizes[first + i] >> skipped & ((1u << bits) - 1));
        }
    for (size_t i = n; i--;) {
        u32 code = of->codes[of->symbols[first + i]], frequency = code >> 16;
        out = spill(states + i, states[i] >> (32 - PRECISION) >= frequency, out);
        states[i] += states[i] / frequency * (SLOTS - frequency) + (code & 0xFFFF);
    }
    return out;
}

INLINE const u8 *refill(u32 *state, const u8 *next) {
    u32 is_low = *state < LEAST_STATE;
    *state = pick((int)is_low, *state << 16 | read16(next), *state);
    return next + 2 * is_low;
}

/* Whether a group can be read unchecked. If the stream has been overrun, it cannot. */
INLINE int make_room(PlaneReader *plane) {
    ptrdiff_t left = plane->end - plane->next;
    if (left < GROUP_BYTES && !plane->in_tail) {
        memset(plane->tail, 0, sizeof plane->tail);
        plane->next = memcpy(plane->tail, plane->next, (size_t)left);
        plane->end = plane->tail + left;
        plane->in_tail = 1;
    }
    return left >= 0;
}

static void decode_group(PlaneReader *plane, size_t n, const u16 *restrict contexts,
                         u32 *restrict changes) {
    u32 *restrict states = plane->states, symbols[MOST_LANES], sizes[MOST_LANES], any = 0;
    i32 bits[MOST_LANES], shift = plane->model.shift;
    const u8 *next = plane->next;
    for (size_t i = 0; i < n; i++) {
        u32 slot = plane->slots[(contexts[i] & -SLOTS) + states[i] % SLOTS];
        states[i] = (slot >> 20) * (states[i] >> PRECISION) + (slot >> 9) % SLOTS;
        next = refill(states + i, next);
        symbols[i] = slot & 511;
    }
    for (size_t i = 0; i < n; i++) {
        i32 token = (i32)(symbols[i] >> 2) - 1, extra = token < 8 ? 0 : (token >> 1) - 2;
        bits[i] = token < 0 ? 0 : MIN(extra + (contexts[i] & 31), 31);
        sizes[i] = ((u32)(token < 8 ? token : 2 + (token & 1)) << bits[i]) + 1;
        any = MAX(any, (u32)bits[i]);
    }
    for (u32 skipped = 0; skipped < any; skipped += 16)
        for (size_t i = 0; i < n; i++) {
            int count = CLAMP(bits[i] - (i32)skipped, 0, 16);
            sizes[i] += (states[i] & ((1u << count) - 1)) << skipped;
            states[i] >>= count;
            next = refill(states + i, next);
        }
    for (size_t i = 0; i < n; i++)
        changes[i] = ((symbols[i] & 2 ? 0u - sizes[i] : sizes[i]) << shift) + (symbols[i] << 31);
    plane->next = next;
}

#ifdef VECTOR
#include "rans_vector.h"
#endif

/* Returns where the words start. They end at `out`. */
static u16 *encode_symbols(const Symbols *of, size_t n, size_t lanes, u32 *states, u16 *out) {
    size_t whole = n - n % lanes;
    for (size_t i = 0; i < lanes; i++)
        states[i] = LEAST_STATE;
    out = encode_group(of, whole, n - whole, states, out);
#ifdef VECTOR
    if (lanes >= 16)
        return encode_vectors(of, whole, lanes, states, out);
#endif
    for (; whole; whole -= lanes)
        out = encode_group(of, whole - lanes, lanes, states, out);
    return out;
}

/* All calls but a plane's last take whole groups. False if the stream ends too early. */
static int decode_symbols(PlaneReader *plane, size_t n, const u16 *contexts, u32 *changes) {
    size_t lanes = (size_t)plane->model.lanes, at = 0;
#ifdef VECTOR
    if (lanes >= 16)
        at = decode_vectors(plane, n - n % lanes, contexts, changes);
#endif
    for (; at < n && make_room(plane); at += lanes)
        decode_group(plane, MIN(lanes, n - at), contexts + at, changes + at);
    return at >= n;
}
