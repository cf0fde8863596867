/* The whole codec. It is compiled once for each processor's path, and the compiler vectorizes it.
 */

/* Unrolled first, a short loop over accumulators would not be vectorized. */
#if defined(__GNUC__) && !defined(__clang__)
#define KEEP_LOOP _Pragma("GCC unroll 1")
#else
#define KEEP_LOOP
#endif

#include "bits.h"
#include "floats.h"
#include "lossless.h"
#include "bounded.h"
#include "trend.h"
#include "method.h"
#include "model.h"
#include "fit.h"
#include "tables.h"
#include "rans.h"
#include "plane.h"
#include "number_lists.h"
#include "masks.h"
#include "sparse.h"
#include "chunk.h"
#include "moments.h"
#include "checksum.h"

#define PATH(name)                                                                                 \
    {name,     encode_chunk, decode_chunk, measure,     measure_changes,                           \
     checksum, digest_to,    pack_trend,   unpack_trend}
