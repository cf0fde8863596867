/* What the Python module and each processor's path share. docs/format.md specifies codec 5. */
#ifndef KERNEL_H
#define KERNEL_H

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Such a build would write other bytes. Without it, the package falls back on NumPy. */
#if defined(__FAST_MATH__) || (defined(FLT_EVAL_METHOD) && FLT_EVAL_METHOD == 2) ||                \
    (defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__)
#error "The kernel needs little-endian words and strict IEEE 754 arithmetic."
#endif

/* GCC for Windows does not align the stack for vectors. */
#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
#define HAS_X86_PATHS 1
#include <immintrin.h>
#endif

#ifdef _MSC_VER
#include <intrin.h>
#define INLINE static __forceinline
#define restrict __restrict
#define PREFETCH(address) (void)(address)
#else
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH __builtin_prefetch
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(x, low, high) MIN(MAX(x, low), high)

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;

/* The first two are 8-bit floats, by their number of exponent bits. */
enum Kind { E4, E5, F16, BF16, F32, F64, KINDS };

enum {
    CHUNK_BYTES = 512 << 10, /* the most that one chunk decodes to */
    BLOCK = 1024,            /* elements that pass through all steps while in the first cache */
    PRECISION = 11,          /* a table's frequencies add up to 2 to this power */
    SLOTS = 1 << PRECISION,
    SYMBOLS = 260,
    MOST_TABLES = 32,
    MOST_LANES = 64,
    LEAST_WIDTH = 16,
    MOST_ROWS = CHUNK_BYTES / LEAST_WIDTH + 2,
    MOST_COLUMNS = 1 << 15,
    BANDS = 3,         /* into which a sparse chunk sorts its elements */
    FULLEST_BAND = 16, /* has a change for one in so many of the chunk's elements */
    MOST_SPARSE = 40,  /* beyond one change in so many, a plane is both smaller and faster */
    TREND_SHARE = 8,   /* a packed trend takes this many times less than its floats */
    MOST_CHANGES = CHUNK_BYTES / FULLEST_BAND + BLOCK,
};

/* A chunk's first byte is one of the last two, or else the number of bases plus any of the rest. */
enum { BOUNDED = 4, WITH_TREND = 16, STORED = 8, SPARSE = 9 };

typedef struct {
    double count; /* 0 where NumPy must measure */
    double mean, std, min, max, zeros, non_finite, update;
} Moments;

/* One chunk of a tensor. Absent arrays are NULL. */
typedef struct {
    int kind;
    size_t size;
    u8 *data;
    const u8 *last, *before; /* its two bases */
    double allowed;          /* the error; 0 for none */
    size_t row_length, first_element;
} Values;

/* How an element's place and its guess choose its table and its number of plain bits. */
typedef struct {
    i32 shift, lanes, by_exponent, width, phase, has_rows, has_columns, base;
    i32 low, high, fold_from, folds, coarse, most_plain, tables;
    i32 has_trend; /* then the second half of the tables is for elements that have just moved */
    i16 rows[MOST_ROWS], columns[MOST_COLUMNS];
} Model;

typedef struct {
    Model model;
    u32 slots[MOST_TABLES * SLOTS], states[MOST_LANES];
    const u8 *next, *end;
    const u8 *ahead[3]; /* the next block's arrays, to be fetched while this one is decoded */
    size_t item;
    int in_tail;
    u8 tail[16 * MOST_LANES + 64]; /* the stream's end, with room to read past it */
} PlaneReader;

typedef struct {
    size_t count; /* of the changes, in the next three */
    u32 places[MOST_CHANGES];
    i32 differences[MOST_CHANGES];
    u8 exponents[MOST_CHANGES];
    u32 ranks[MOST_CHANGES], far_places[MOST_CHANGES], far_sizes[MOST_CHANGES];
    i32 moves[MOST_CHANGES];
    u64 members[BANDS - 1][CHUNK_BYTES / 64];
    u32 before[CHUNK_BYTES / 64];
} SparseWork;

typedef union {
    PlaneReader planes[2];
    SparseWork sparse;
} Decoder;

typedef struct {
    SparseWork sparse;
    int has_changes; /* whether that lists all changes of the chunk that was encoded last */
    Model model;
    i32 residuals[CHUNK_BYTES];
    u16 sides[CHUNK_BYTES], low_sides[CHUNK_BYTES / 8];
    u8 plain_bits[CHUNK_BYTES];
    u32 counts[4][MOST_TABLES * SYMBOLS], codes[MOST_TABLES * SYMBOLS];
    float row_means[MOST_ROWS], column_means[MOST_COLUMNS], line[MOST_COLUMNS + 16];
    u16 words[3 * CHUNK_BYTES + 64];
    u8 out[8 * CHUNK_BYTES];
} Encoder;

/* A thread's working memory. Only the part that a chunk needs is ever touched. */
typedef union {
    Encoder encoder;
    struct {
        Decoder decoder;
        u64 spare[3][CHUNK_BYTES / 8]; /* for the frames that a chain passes through */
        u8 chunk[CHUNK_BYTES + 1];
    } reading;
} Scratch;

/* XXH3's state, between two of its blocks. */
typedef struct {
    u64 lanes[8];
    size_t done;
} Digest;

/* All of them give the same bytes. */
typedef struct {
    const char *name;
    /* Returns the length, at most `size + 1`. Under an error, `data` becomes what is decoded. */
    size_t (*encode)(const Values *values, Encoder *encoder, u8 *out, int *bases_used);
    /* Returns NULL, or what is wrong with the chunk. A SPARSE one may have `data` at `last`. */
    const char *(*decode)(const Values *values, const u8 *chunk, size_t length, Decoder *decoder);
    /* `floats` has the 256 values of an 8-bit type. `past` may be NULL. */
    Moments (*measure)(int kind, const u8 *data, const u8 *past, size_t size, const float *floats);
    /* The same from the changes alone, given the figures of `last`. The count is 0 if it cannot. */
    Moments (*measure_changes)(const Values *values, const SparseWork *changes, Moments known,
                               const float *floats);
    u64 (*checksum)(const u8 *data, size_t size);
    /* Takes `data` up to byte `stop` into a zeroed digest. At `size`, it returns the checksum. */
    u64 (*digest_to)(Digest *digest, const u8 *data, size_t stop, size_t size);
    void (*pack_trend)(const u8 *last, const u8 *before, size_t size, u8 *trend);
    u8 *(*unpack_trend)(const u8 *trend, const u8 *last, size_t size, u8 *before);
} Path;

extern const Path portable_path;
/* NULL if this processor cannot run it. */
const Path *find_avx2_path(void), *find_avx512_path(void);

INLINE size_t item_size(int kind) {
    return kind <= E5 ? 1 : kind <= BF16 ? 2 : kind == F32 ? 4 : 8;
}

#define READER(name, type)                                                                         \
    INLINE type name(const void *from) {                                                           \
        type value;                                                                                \
        memcpy(&value, from, sizeof value);                                                        \
        return value;                                                                              \
    }
READER(read16, u16)
READER(read32, u32)
READER(read64, u64)

#endif
