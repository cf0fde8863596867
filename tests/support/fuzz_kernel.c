/* Codes random chunks on each path, then damages them and decodes again: fuzz_kernel ROUNDS

   Prints a digest of all that was written, which must be the same on every processor. Each array
   is allocated at its exact size, so that the address sanitizer sees any step outside it. */
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

#define CHECK(condition)                                                                           \
    if (!(condition))                                                                              \
    printf("round %d: not so that %s\n", round_number, #condition), exit(1)

static int round_number;
static const Path *paths[2];
static Scratch *scratch;
static float every_byte[256];
static u64 digest, refused;

static u64 any(void) {
    static u64 state = 1;
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return state;
}

static size_t below(size_t limit) {
    return (size_t)((any() >> 11) % limit);
}

static double noise(void) {
    double one = (double)below(1 << 30), other = (double)below(1 << 30);
    return (one - other) / (1 << 30);
}

static u8 *copy_of(const u8 *data, size_t size) {
    return memcpy(malloc(size), data, size);
}

/* Near enough to each type for a test: the leading bits of a float. */
static void store(int kind, u8 *to, double value) {
    float single = (float)value;
    if (kind == F64)
        memcpy(to, &value, 8);
    else
        memcpy(to, (u8 *)&single + 4 - item_size(kind), item_size(kind));
}

/* Three frames of weights in motion, newest first, with zeros and arbitrary bits among them. */
static void invent(int kind, size_t n, size_t row_length, u8 *frames[3]) {
    size_t item = item_size(kind), zeros = below(4), wild = below(6), still = below(4);
    size_t calm = below(3) ? 1 : (size_t)32 << below(5); /* one in so many changes at all */
    double speed = ldexp(1, -(int)below(26));
    for (size_t i = 0; i < n; i++) {
        double value = noise(), move = noise() * speed;
        move = ldexp(move, -(int)(i / row_length % 5 + i % row_length % 3));
        for (int frame = 2; frame >= 0; frame--) {
            u64 bits = any();
            value += still || below(20) == 0 ? move * (1 + noise() / 8) : 0;
            store(kind, frames[frame] + item * i, zeros || i % 7 > 3 ? value : value * 0);
            if (wild == 0 || (wild == 1 && below(50) == 0))
                memcpy(frames[frame] + item * i, &bits, item);
        }
        if (below(fabs(value) < 0.02 ? 1 + calm / 8 : calm))
            memcpy(frames[0] + item * i, frames[1] + item * i, item);
    }
}

static void decode_damaged(const Values *of, const u8 *chunk, size_t length) {
    size_t kept = below(8) ? length : below(length + 1);
    u8 *damaged = copy_of(chunk, kept);
    for (size_t changes = 1 + below(3); kept && changes--;) {
        size_t header = (size_t)8 << below(6), at = below(below(4) ? MIN(kept, header) : kept);
        damaged[at] ^= (u8)(below(2) ? 1u << below(8) : any());
    }
    Values to = *of;
    to.kind = below(16) ? to.kind : (int)below(KINDS);
    to.size = below(16) ? to.size : 1 + below(to.size);
    to.size -= to.size % item_size(to.kind);
    int faults = 0;
    for (int i = 0; to.size && i < 2; i++) {
        to.data = malloc(to.size);
        faults += paths[i]->decode(&to, damaged, kept, &scratch->reading.decoder) != NULL;
        free(to.data);
    }
    CHECK(faults != 1);
    refused += faults > 0;
    free(damaged);
}

static void check_trend(const Path *path, const u8 *last, const u8 *before, size_t size) {
    size_t packed = (size + TREND_SHARE - 1) / TREND_SHARE;
    u8 *trend = malloc(packed), *again = malloc(packed), *made_up = malloc(size);
    path->pack_trend(last, before, size, trend);
    path->pack_trend(last, path->unpack_trend(trend, last, size, made_up), size, again);
    CHECK(!memcmp(trend, again, packed));
    free(trend), free(again), free(made_up);
}

static void one_round(void) {
    int kind = (int)below(KINDS);
    size_t item = item_size(kind), most = CHUNK_BYTES / item, bases = below(4);
    size_t n = below(60) ? 1 + below((size_t)2 << below(14)) : most - below(2) * below(most);
    size_t size = n * item, row_length = 1 + below((size_t)8 << below(8));
    u8 *frames[3] = {malloc(size), malloc(size), malloc(size)}, *chunks[2], *decoded[2];
    invent(kind, n, row_length, frames);
    Values of = {
        kind, size,       NULL,          bases ? frames[1] : NULL, bases > 1 ? frames[2] : NULL,
        0,    row_length, below(1 << 20)};
    of.allowed = kind > E5 && below(2) ? ldexp(1, -(int)below(30)) : 0;
    size_t lengths[2];
    Moments moments[2];
    for (int i = 0; i < 2; i++) {
        int used;
        of.data = decoded[i] = copy_of(frames[0], size), chunks[i] = malloc(size + 1);
        lengths[i] = paths[i]->encode(&of, &scratch->encoder, chunks[i], &used);
        moments[i] = paths[i]->measure(kind, of.data, of.last, size, every_byte);
    }
    CHECK(lengths[0] == lengths[1] && !memcmp(chunks[0], chunks[1], lengths[0]));
    CHECK(!memcmp(moments, moments + 1, sizeof *moments));
    CHECK(of.allowed > 0 || !memcmp(decoded[0], frames[0], size));
    u8 *chunk = copy_of(chunks[0], lengths[0]);
    for (int i = 0; i < 2; i++) {
        of.data = memset(frames[0], 0x55, size);
        CHECK(!paths[i]->decode(&of, chunk, lengths[0], &scratch->reading.decoder));
        CHECK(!memcmp(of.data, decoded[i], size));
        if (*chunk == SPARSE) { /* which may also be decoded in place */
            Values in_place = of;
            in_place.last = memcpy(of.data, of.last, size);
            CHECK(!paths[i]->decode(&in_place, chunk, lengths[0], &scratch->reading.decoder));
            CHECK(!memcmp(of.data, decoded[i], size));
        }
        if (item == 2)
            check_trend(paths[i], frames[1], frames[2], size);
        digest = digest * 31 + paths[i]->checksum(chunk, lengths[0]);
        digest = digest * 31 + paths[i]->checksum((u8 *)moments, sizeof moments);
        free(chunks[i]), free(decoded[i]);
    }
    for (int tries = 0; tries < 20; tries++)
        decode_damaged(&of, chunk, lengths[0]);
    free(frames[0]), free(frames[1]), free(frames[2]), free(chunk);
}

int main(int count, char **arguments) {
    const Path *others[] = {find_avx2_path(), find_avx512_path()};
    paths[0] = &portable_path;
    scratch = malloc(sizeof *scratch);
    for (int i = 0; i < 256; i++)
        every_byte[i] = (float)(i - 128);
    for (; count == 2 && round_number < atoi(arguments[1]); round_number++) {
        const Path *other = others[round_number % 2] ? others[round_number % 2] : others[0];
        paths[1] = other ? other : paths[0];
        one_round();
    }
    printf("%llx %llu\n", (unsigned long long)digest, (unsigned long long)refused);
    free(scratch);
    return 0;
}
