/* Vectors of VECTOR 32-bit lanes, for the paths that have them. */

typedef u32 Words __attribute__((vector_size(4 * VECTOR)));
typedef i32 Ints __attribute__((vector_size(4 * VECTOR)));
typedef u64 Longs __attribute__((vector_size(4 * VECTOR)));
typedef float Floats __attribute__((vector_size(4 * VECTOR)));

READER(load_words, Words)

INLINE void store_words(void *to, Words words) {
    memcpy(to, &words, sizeof words);
}
