/* The path for x86-64 processors with AVX2. */
#include "kernel.h"
#ifdef HAS_X86_PATHS

/* For each set of lanes: where each takes its word from, and where each word comes from. */
static u8 word_of_lane[256][8], bytes_of_word[256][16];

static void fill_lane_tables(void) {
    for (int set = 0; set < 256; set++) {
        int taken = 0, place = 8 - __builtin_popcount((unsigned)set);
        for (int lane = 0; lane < 8; lane++)
            if (set >> lane & 1) {
                word_of_lane[set][lane] = (u8)taken++;
                bytes_of_word[set][2 * place] = (u8)(2 * lane);
                bytes_of_word[set][2 * place++ + 1] = (u8)(2 * lane + 1);
            }
    }
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,bmi,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx2,bmi,bmi2,popcnt")
#endif

#define VECTOR 8
#include "vector.h"

INLINE Words load_bytes(const void *from) {
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((i64)read64(from)));
}

INLINE Words load_halves(const void *from) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE Words gather(const u32 *table, Words at) {
    return (Words)_mm256_i32gather_epi32((const int *)table, (__m256i)at, 4);
}

INLINE Ints greater(Ints a, Ints b) {
    return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE Ints lesser(Ints a, Ints b) {
    return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

INLINE int any_above(Ints values, i32 limit) {
    return _mm256_movemask_ps((__m256)(values > limit));
}

/* Moves the low word of each lane whose `value` is above `limit` to just before `out`. */
INLINE Words spill_above(Words state, Ints value, Ints limit, u16 **out) {
    Ints is_full = value > limit;
    int set = _mm256_movemask_ps((__m256)is_full);
    __m256i low = (__m256i)(state & 0xFFFF);
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    words = _mm_shuffle_epi8(words, _mm_loadu_si128((const void *)bytes_of_word[set]));
    _mm_storeu_si128((void *)(*out - 8), words);
    *out -= __builtin_popcount((unsigned)set);
    return state >> (Words)(is_full & 16);
}

INLINE Words refill_words(Words state, const u8 **next) {
    Words is_low = (Words)(state >> 16 == 0);
    int set = _mm256_movemask_ps((__m256)is_low);
    Words words = (Words)_mm256_permutevar8x32_epi32((__m256i)load_halves(*next),
                                                     (__m256i)load_bytes(word_of_lane[set]));
    *next += 2 * __builtin_popcount((unsigned)set);
    return state << (is_low & 16) | (words & is_low);
}

INLINE u64 pack_flags(const u8 *flags) {
    u32 low = (u32)_mm256_movemask_epi8((__m256i)load_words(flags));
    return (u64)(u32)_mm256_movemask_epi8((__m256i)load_words(flags + 32)) << 32 | low;
}

INLINE Longs multiply_halves(Longs words) {
    return (Longs)_mm256_mul_epu32((__m256i)words, (__m256i)(words >> 32));
}

INLINE Longs swap_neighbours(Longs words) {
    return (Longs)_mm256_shuffle_epi32((__m256i)words, 0x4E);
}

#include "path.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif

const Path *find_avx2_path(void) {
#ifdef HAS_X86_PATHS
    static const Path path = PATH("AVX2");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
        fill_lane_tables();
        return &path;
    }
#endif
    return NULL;
}
