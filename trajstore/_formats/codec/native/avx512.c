/* The path for x86-64 processors with AVX-512. */
#include "kernel.h"
#ifdef HAS_X86_PATHS

#ifdef __clang__
#pragma clang attribute push(                                                                      \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,bmi,bmi2,popcnt"))),                 \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,bmi,bmi2,popcnt,prefer-vector-width=512")
#endif

#define VECTOR 16
#include "vector.h"

INLINE Words load_bytes(const void *from) {
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE Words load_halves(const void *from) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE Words gather(const u32 *table, Words at) {
    return (Words)_mm512_i32gather_epi32((__m512i)at, table, 4);
}

INLINE Ints greater(Ints a, Ints b) {
    return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE Ints lesser(Ints a, Ints b) {
    return (Ints)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

INLINE int any_above(Ints values, i32 limit) {
    return _mm512_cmpgt_epi32_mask((__m512i)values, _mm512_set1_epi32(limit));
}

/* Moves the low word of each lane whose `value` is above `limit` to just before `out`. */
INLINE Words spill_above(Words state, Ints value, Ints limit, u16 **out) {
    __m512i all = (__m512i)state;
    __mmask16 is_full = _mm512_cmpgt_epi32_mask((__m512i)value, (__m512i)limit);
    u32 count = (u32)__builtin_popcount(is_full);
    __m256i words = _mm512_cvtepi32_epi16(_mm512_mask_compress_epi32(all, is_full, all));
    _mm256_mask_storeu_epi16(*out -= count, (__mmask16)_bzhi_u32(~0u, count), words);
    return (Words)_mm512_mask_srli_epi32(all, is_full, all, 16);
}

INLINE Words refill_words(Words state, const u8 **next) {
    __m512i all = (__m512i)state, words = (__m512i)load_halves(*next);
    __mmask16 is_low = _mm512_cmplt_epu32_mask(all, _mm512_set1_epi32(1 << 16));
    *next += 2 * __builtin_popcount(is_low);
    words = _mm512_mask_expand_epi32(words, is_low, words);
    return (Words)_mm512_mask_or_epi32(all, is_low, (__m512i)(state << 16), words);
}

INLINE u64 pack_flags(const u8 *flags) {
    return _mm512_movepi8_mask((__m512i)load_words(flags));
}

INLINE Longs multiply_halves(Longs words) {
    return (Longs)_mm512_mul_epu32((__m512i)words, (__m512i)(words >> 32));
}

INLINE Longs swap_neighbours(Longs words) {
    return (Longs)_mm512_shuffle_epi32((__m512i)words, _MM_PERM_BADC);
}

#include "path.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif

const Path *find_avx512_path(void) {
#ifdef HAS_X86_PATHS
    static const Path path = PATH("AVX-512");
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("bmi2"))
        return &path;
#endif
    return NULL;
}
