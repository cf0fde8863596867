/* XXH3's 64-bit hash with seed 0, as its specification defines it.

   The xxhash package gives the same, but a call for each chunk would take the GIL each time. */

#define PRIME32_1 0x9E3779B1u
#define PRIME64_1 0x9E3779B185EBCA87u
#define PRIME64_2 0xC2B2AE3D27D4EB4Fu
#define PRIME64_3 0x165667B19E3779F9u

static const u8 secret[] = "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde"
                           "\xd4\x6d\xe9\x83\x90\x97\xdb"
                           "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82"
                           "\x5a\xd0\x7d\xcc\xff\x72\x21"
                           "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c"
                           "\x28\x52\xbb\x91\xc3\x00\xcb"
                           "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38"
                           "\x19\xef\x46\xa9\xde\xac\xd8"
                           "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a"
                           "\x51\xe0\x4b\xcd\xb4\x59\x31"
                           "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5"
                           "\x81\xa0\xff\xfa\x13\x63\xeb"
                           "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b"
                           "\x16\xbe\x58\x7d\x47\xa1\xfc"
                           "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf"
                           "\xd7\xfb\xca\xbb\x4b\x40\x7e";

/* The two halves of the 128-bit product, XORed. */
INLINE u64 folded_product(u64 a, u64 b) {
    u64 low = (u64)(u32)a * (u32)b, one = (a >> 32) * (u32)b, other = (u32)a * (b >> 32);
    u64 middle = (low >> 32) + (u32)one + other;
    return a * b ^ ((a >> 32) * (b >> 32) + (one >> 32) + (middle >> 32));
}

INLINE u64 scatter(u64 hash) {
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9u;
    return hash ^ hash >> 32;
}

INLINE u64 mix_pair(const void *data, size_t key) {
    return folded_product(read64(data) ^ read64(secret + key),
                          read64((const u8 *)data + 8) ^ read64(secret + key + 8));
}

static u64 hash_of_16_or_fewer(const u8 *data, size_t size) {
    if (size > 8) {
        u64 low = read64(data) ^ read64(secret + 24) ^ read64(secret + 32), reversed = 0;
        u64 high = read64(data + size - 8) ^ read64(secret + 40) ^ read64(secret + 48);
        for (int bit = 0; bit < 64; bit += 8)
            reversed = reversed << 8 | (low >> bit & 255);
        return scatter(size + reversed + high + folded_product(low, high));
    }
    if (size >= 4) {
        u64 hash = read32(data + size - 4) + ((u64)read32(data) << 32);
        hash ^= read64(secret + 8) ^ read64(secret + 16);
        hash = (hash ^ (hash << 49 | hash >> 15) ^ (hash << 24 | hash >> 40)) * 0x9FB21C651E98DF25u;
        hash = (hash ^ ((hash >> 35) + size)) * 0x9FB21C651E98DF25u;
        return hash ^ hash >> 28;
    }
    u64 hash = read64(secret + 56) ^ read64(secret + 64);
    if (size)
        hash = (data[size - 1] | size << 8 | (u32)data[0] << 16 | (u32)data[size / 2] << 24) ^
               read32(secret) ^ read32(secret + 4);
    hash = (hash ^ hash >> 33) * PRIME64_2;
    hash = (hash ^ hash >> 29) * PRIME64_3;
    return hash ^ hash >> 32;
}

static u64 hash_of_240_or_fewer(const u8 *data, size_t size) {
    u64 hash = size * PRIME64_1;
    if (size <= 128) {
        for (size_t i = 0; 32 * i < size; i++)
            hash +=
                mix_pair(data + 16 * i, 32 * i) + mix_pair(data + size - 16 * i - 16, 32 * i + 16);
        return scatter(hash);
    }
    for (size_t i = 0; i < 8; i++)
        hash += mix_pair(data + 16 * i, 16 * i);
    hash = scatter(hash);
    for (size_t i = 8; i < size / 16; i++)
        hash += mix_pair(data + 16 * i, 16 * (i - 8) + 3);
    return scatter(hash + mix_pair(data + size - 16, 119));
}

/* Each lane also gets its neighbour's plain words: those are summed apart, and added once. */
INLINE void add_stripes(u64 *restrict lanes, const u8 *restrict data, size_t stripes, size_t key) {
#ifdef VECTOR
    for (size_t part = 0; part < 64; part += sizeof(Words)) {
        Longs products = (Longs)load_words(lanes + part / 8), plain = {0};
        for (size_t stripe = 0; stripe < stripes; stripe++) {
            Longs word = (Longs)load_words(data + 64 * stripe + part);
            products += multiply_halves(word ^ (Longs)load_words(secret + key + 8 * stripe + part));
            plain += word;
        }
        store_words(lanes + part / 8, (Words)(products + swap_neighbours(plain)));
    }
#else
    u64 products[8] = {0}, plain[8] = {0};
    for (size_t stripe = 0; stripe < stripes; stripe++)
        KEEP_LOOP for (size_t i = 0; i < 8; i++) {
            u64 word = read64(data + 64 * stripe + 8 * i);
            u64 keyed = word ^ read64(secret + key + 8 * stripe + 8 * i);
            products[i] += (u64)(u32)keyed * (u32)(keyed >> 32), plain[i] += word;
        }
    for (size_t i = 0; i < 8; i++)
        lanes[i] += products[i] + plain[i ^ 1];
#endif
}

static u64 digest_to(Digest *digest, const u8 *data, size_t stop, size_t size) {
    static const u64 first[8] = {0xC2B2AE3Du,         PRIME64_1,   PRIME64_2,           PRIME64_3,
                                 0x85EBCA77C2B2AE63u, 0x85EBCA77u, 0x27D4EB2F165667C5u, PRIME32_1};
    if (size <= 240)
        return size <= 16 ? hash_of_16_or_fewer(data, size) : hash_of_240_or_fewer(data, size);
    u64 lanes[8];
    size_t at = digest->done;
    memcpy(lanes, at ? digest->lanes : first, sizeof lanes);
    for (; stop - at > 1024; at += 1024) {
        add_stripes(lanes, data + at, 16, 0);
        for (size_t i = 0; i < 8; i++)
            lanes[i] = (lanes[i] ^ lanes[i] >> 47 ^ read64(secret + 128 + 8 * i)) * PRIME32_1;
    }
    if (stop < size) {
        memcpy(digest->lanes, lanes, sizeof lanes), digest->done = at;
        return 0;
    }
    add_stripes(lanes, data + at, (size - at - 1) / 64, 0);
    add_stripes(lanes, data + size - 64, 1, 121);
    u64 hash = size * PRIME64_1;
    for (size_t i = 0; i < 4; i++)
        hash += mix_pair(lanes + 2 * i, 11 + 16 * i);
    return scatter(hash);
}

static u64 checksum(const u8 *data, size_t size) {
    return digest_to(&(Digest){.done = 0}, data, size, size);
}
