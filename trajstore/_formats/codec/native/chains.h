/* Following a tensor's records back through the frames' tables, and decoding them from the file.
   Python's cost for each record of each chain would be more than that of its bytes.

   Whatever is unusual or fails a check is left to decoder.py, which mends it or names the fault. */

/* As in tables.py. */
enum { SAME = 1, RAW = 2, MODELLED = 5, IN_BASE = 6, RECORD_BYTES = 60, LISTED_BYTES = 20 };

typedef struct {
    unsigned long long table; /* its offset */
    unsigned slot;
    PyObject *ref;
} Key;

typedef struct {
    Key key, base_keys[2];
    int codec, bases;
    u64 digest;
    const u8 *chunks; /* as its table lists them */
} Record;

typedef struct {
    Call call;
    PyObject *tables;
    int file, longest;
    Record *records;
    size_t count, room;
    u8 *is_done; /* for each task */
} Reading;

typedef struct {
    const Reading *reading;
    Values values;       /* with the bases that are at hand */
    size_t first, steps; /* among the records, newest first */
    u8 *out[2];          /* for the first two steps; the second may be NULL */
    /* Only if `out[0]` is patched in place: for the values under the first step, or their trend. */
    u8 *earlier;
    int is_in_place, holds_trend;
    u64 expected[2];
    Digest digests[2];
    size_t digested; /* so many chunks */
    int is_digesting, has_failed;
} Chain;

/* Points the chain's values to the bases of a record, and returns true, if they are at hand. */
typedef int FindBases(Reading *reading, Chain *chain, const Record *record, void *context);

INLINE int is_same_key(Key a, Key b) {
    return a.table == b.table && a.slot == b.slot;
}

static int make_key(Key *key, PyObject *ref, unsigned slot) {
    PyObject *offset = PyTuple_GetItem(ref, 0);
    *key = (Key){offset ? PyLong_AsUnsignedLongLong(offset) : 0, slot, ref};
    return !PyErr_Occurred();
}

/* False unless it is there, and has `size` bytes in chunks of the usual size. */
static int find_record(PyObject *tables, Key key, size_t size, Record *to) {
    PyObject *table = PyObject_GetItem(tables, key.ref), *bases;
    const u8 *records, *chunks;
    Py_ssize_t records_size, chunks_size;
    Py_XDECREF(table); /* `tables` keeps it */
    if (!table ||
        !PyArg_ParseTuple(table, "y#y#O!", &records, &records_size, &chunks, &chunks_size,
                          &PyList_Type, &bases) ||
        key.slot >= (size_t)records_size / RECORD_BYTES)
        return 0;
    const u8 *fields = records + (size_t)key.slot * RECORD_BYTES;
    *to = (Record){.key = key, .codec = fields[0], .bases = fields[1]};
    if (to->bases > 2 || read64(fields + 28) != size)
        return 0;
    for (int i = 0; i < to->bases; i++) {
        u32 number = read32(fields + 4 + 8 * i);
        if (number >= (size_t)PyList_Size(bases) ||
            !make_key(to->base_keys + i, PyList_GetItem(bases, number), read32(fields + 8 + 8 * i)))
            return 0;
    }
    if (to->codec == SAME)
        return to->bases == 1;
    to->digest = read64(fields + 36);
    if (to->codec == IN_BASE)
        return !to->bases;
    u64 first = read32(fields + 24), count = (size + CHUNK_BYTES - 1) / CHUNK_BYTES;
    if (read32(fields + 20) != CHUNK_BYTES || first + count > (size_t)chunks_size / LISTED_BYTES)
        return 0;
    to->chunks = chunks + first * LISTED_BYTES;
    return 1;
}

static int add_record(Reading *reading, const Record *record) {
    if (reading->count == reading->room) {
        reading->room = 2 * reading->room + 64;
        Record *more = realloc(reading->records, reading->room * sizeof *more);
        if (!more)
            return PyErr_NoMemory(), 0;
        reading->records = more;
    }
    reading->records[reading->count++] = *record;
    return 1;
}

/* The record that has a tensor's values, even if this frame only refers to them. */
static int find_origin(PyObject *tables, Key key, size_t size, Record *to) {
    return find_record(tables, key, size, to) &&
           (to->codec != SAME ||
            (find_record(tables, to->base_keys[0], size, to) && to->codec != SAME));
}

/* Reads a base model's tensor into `out`, or if that is None into a new array. Returns it. */
static PyObject *read_in_base(Reading *reading, Chain *chain, Key key, PyObject *out) {
    PyObject *values =
        PyObject_CallMethod(reading->tables, "read_in_base", "OIO", key.ref, key.slot, out);
    int ok = values && values != Py_None &&
             borrow(&reading->call, values, PyBUF_SIMPLE, &chain->values.size, &chain->values.last);
    Py_XDECREF(values); /* the call keeps what it has borrowed */
    return ok ? values : NULL;
}

/* Lists the records down to one whose bases are at hand. Each must stand on the next two. */
static int follow_bases(Reading *reading, Chain *chain, Record record, FindBases *find_bases,
                        void *context) {
    for (chain->first = reading->count; chain->steps++ < (size_t)reading->longest;) {
        int is_modelled = record.codec == MODELLED && chain->values.kind < KINDS;
        if (!(record.codec == RAW ? !record.bases : is_modelled) || !add_record(reading, &record))
            return 0;
        if (!record.bases || find_bases(reading, chain, &record, context))
            return 1;
        Record base;
        if (PyErr_Occurred() ||
            !find_record(reading->tables, record.base_keys[0], chain->values.size, &base) ||
            (record.bases == 2 &&
             !(base.bases && is_same_key(base.base_keys[0], record.base_keys[1]))))
            return 0;
        record = base;
    }
    return 0;
}

static int add_chunks(Reading *reading, Chain *chain) {
    for (size_t at = 0, size = chain->values.size; at < size; at += CHUNK_BYTES)
        if (!add_task(&reading->call, chain, at / CHUNK_BYTES,
                      MAX(chain->steps, 1) * (MIN(CHUNK_BYTES, size - at) / 2 + 1024)))
            return 0;
    return 1;
}

static u8 *free_spare(Scratch *scratch, const u8 *last, const u8 *before) {
    u8 *spare = (u8 *)scratch->reading.spare;
    while (spare == last || spare == before)
        spare += CHUNK_BYTES;
    return spare;
}

/* Returns the checked bytes of a record's chunk, or NULL. */
static const u8 *read_chunk(const Reading *reading, const Record *record, size_t number,
                            size_t size, Scratch *scratch, size_t *length) {
    const u8 *listed = record->chunks + number * LISTED_BYTES;
    u64 offset = read64(listed), end = record->key.table;
    u8 *chunk = scratch->reading.chunk;
    *length = read32(listed + 8);
    int is_sound = (record->codec == RAW ? *length == size : *length && *length <= size + 1) &&
                   offset <= end && *length <= end - offset &&
                   pread(reading->file, chunk, *length, (off_t)offset) == (ssize_t)*length &&
                   path->checksum(chunk, *length) == read64(listed + 12);
    return is_sound ? chunk : NULL;
}

/* All steps at once, while the chunk is in the processor's cache. */
static int is_decoded(const Chain *chain, size_t number, Scratch *scratch) {
    const Record *records = chain->reading->records + chain->first;
    size_t at = number * CHUNK_BYTES, length;
    const u8 *last = moved(chain->values.last, at), *before = moved(chain->values.before, at);
    Values to = {.kind = chain->values.kind, .size = MIN(CHUNK_BYTES, chain->values.size - at)};
    u8 *own = chain->out[0] + at, *writable = chain->is_in_place ? own : NULL;
    u8 *earlier =
        chain->earlier ? chain->earlier + (chain->holds_trend ? at / TREND_SHARE : at) : NULL;
    if (chain->values.before && chain->holds_trend)
        before = path->unpack_trend(earlier, last, to.size, free_spare(scratch, NULL, NULL));
    for (size_t step = chain->steps; step--;) {
        const u8 *chunk =
            read_chunk(chain->reading, records + step, number, to.size, scratch, &length);
        if (!chunk)
            return 0;
        to.last = records[step].bases > 0 ? last : NULL;
        to.before = records[step].bases > 1 ? before : NULL;
        int is_raw = records[step].codec == RAW;
        int needs_last = step ? records[step - 1].bases > 1 : earlier != NULL;
        if (step < 2 && chain->out[step] && (!chain->is_in_place || (own != last && own != before)))
            to.data = chain->out[step] + at;
        else if (!is_raw && *chunk == SPARSE && writable && writable == last && !needs_last)
            to.data = writable;
        else
            to.data = writable = free_spare(scratch, last, before);
        if (is_raw)
            memcpy(to.data, chunk, length);
        else if (path->decode(&to, chunk, length, &scratch->reading.decoder))
            return 0;
        before = last, last = to.data;
    }
    if (earlier && before && chain->holds_trend)
        path->pack_trend(last, before, to.size, earlier);
    else if (earlier && before)
        memcpy(earlier, before, to.size);
    if (last != own)
        memcpy(own, last, to.size);
    return 1;
}

#define LOAD(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)

/* A digest must take the chunks in order. Whichever thread finds the next one ready takes it in,
   while it is still in a cache. */
static void digest_what_is_ready(Chain *chain, const u8 *is_done) {
    size_t size = chain->values.size, next = LOAD(&chain->digested);
    while (next * CHUNK_BYTES < size && LOAD(is_done + next) &&
           !__atomic_exchange_n(&chain->is_digesting, 1, __ATOMIC_SEQ_CST)) {
        for (next = chain->digested; next * CHUNK_BYTES < size && LOAD(is_done + next); next++)
            for (int i = 0; i < 2 && chain->out[i] && !LOAD(&chain->has_failed); i++) {
                size_t stop = MIN(size, (next + 1) * CHUNK_BYTES);
                u64 digest = path->digest_to(chain->digests + i, chain->out[i], stop, size);
                if (stop == size && digest != chain->expected[i])
                    STORE(&chain->has_failed, 1);
            }
        STORE(&chain->digested, next);
        STORE(&chain->is_digesting, 0);
    }
}

static void decode_chain(const Task *task, Scratch *scratch) {
    Chain *chain = task->owner;
    u8 *is_done = chain->reading->is_done + (task - chain->reading->call.tasks);
    if (chain->steps && !LOAD(&chain->has_failed) && !is_decoded(chain, task->number, scratch))
        STORE(&chain->has_failed, 1);
    STORE(is_done, 1);
    digest_what_is_ready(chain, is_done - task->number);
}

static int decode_chains(Reading *reading, int threads) {
    if (!(reading->is_done = calloc(reading->call.count + 1, 1)))
        return PyErr_NoMemory(), 0;
    return run_tasks(decode_chain, reading->call.tasks, reading->call.count, threads);
}

static void end_reading(Reading *reading) {
    give_back(&reading->call), free(reading->records), free(reading->is_done);
}

/* Whether the chain is of a size and a kind that can be read. */
static int start_chain(Reading *reading, Chain *chain) {
    Values *values = &chain->values;
    chain->reading = reading;
    return values->size && (values->kind == KINDS || check_kind(values->kind, values->size));
}
