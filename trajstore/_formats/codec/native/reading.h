/* Whole tensors, from a frame's table and the file. Python's cost for each record of each chain
   would be more than that of its bytes.

   Whatever is unusual or fails a check is left to decoder.py, which mends it or names the fault. */
#include <sys/mman.h>

/* As in tables.py. */
enum { SAME = 1, RAW = 2, MODELLED = 5, RECORD_BYTES = 60, LISTED_BYTES = 20 };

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

/* What decoder.py remembers of a tensor: its last values, and those of their newest base. */
typedef struct {
    Key keys[2];
    PyObject *values[2];
} Known;

typedef struct {
    Call call;
    PyObject *tables;
    int file, longest;
    Record *records;
    size_t count, room;
} Reading;

typedef struct {
    const Reading *reading;
    Values values;       /* with the bases that are at hand */
    size_t first, steps; /* among the records, newest first */
    u8 *out[2];          /* for the first two steps */
    PyObject *lineage, *entry, *result;
    size_t chunks_left;
    int has_failed;
} Chain;

INLINE int is_same_key(Key a, Key b) {
    return a.table == b.table && a.slot == b.slot;
}

static PyObject *at_hand(const Known *known, Key key, size_t size) {
    for (int i = 0; i < 2 && known->values[i]; i++)
        if (is_same_key(known->keys[i], key) && PyObject_Size(known->values[i]) == (Py_ssize_t)size)
            return known->values[i];
    return NULL;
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
    u64 first = read32(fields + 24), count = (size + CHUNK_BYTES - 1) / CHUNK_BYTES;
    if (read32(fields + 20) != CHUNK_BYTES || first + count > (size_t)chunks_size / LISTED_BYTES)
        return 0;
    to->chunks = chunks + first * LISTED_BYTES, to->digest = read64(fields + 36);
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

/* Lists the records down to one whose bases are at hand. Each must stand on the next two. */
static int follow_bases(Reading *reading, Chain *chain, Record record, const Known *known) {
    Values *values = &chain->values;
    for (chain->first = reading->count; chain->steps++ < (size_t)reading->longest;) {
        int suits =
            record.codec == RAW ? !record.bases : record.codec == MODELLED && values->kind < KINDS;
        if (!suits || !add_record(reading, &record))
            return 0;
        PyObject *bases[2] = {Py_None, Py_None};
        for (int i = 0; i < record.bases; i++)
            bases[i] = at_hand(known, record.base_keys[i], values->size);
        if (bases[0] && bases[1])
            return borrow(&reading->call, bases[0], PyBUF_SIMPLE, &values->size, &values->last) &&
                   borrow(&reading->call, bases[1], PyBUF_SIMPLE, &values->size, &values->before);
        Record base;
        if (!find_record(reading->tables, record.base_keys[0], values->size, &base) ||
            (record.bases == 2 &&
             !(base.bases && is_same_key(base.base_keys[0], record.base_keys[1]))))
            return 0;
        record = base;
    }
    return 0;
}

static PyObject *new_values(size_t size, u8 **bytes) {
    PyObject *values = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    *bytes = values ? (u8 *)PyBytes_AsString(values) : NULL;
#ifdef MADV_HUGEPAGE
    if (values && size >= 4 << 20) /* as NumPy does: faults on small pages cost more than coding */
        madvise(*bytes + -(uintptr_t)*bytes % 4096, size - 4096, MADV_HUGEPAGE);
#endif
    return values;
}

/* Leaves `result` NULL for a tensor that it cannot do. */
static void plan_chain(Reading *reading, Chain *chain, Key key, const Known *known) {
    size_t size = chain->values.size;
    Record record;
    if (!find_record(reading->tables, key, size, &record))
        return;
    key = record.codec == SAME ? record.base_keys[0] : key;
    if ((chain->result = at_hand(known, key, size))) {
        Py_INCREF(chain->result);
        return;
    }
    if ((record.codec == SAME && !find_record(reading->tables, key, size, &record)) ||
        !follow_bases(reading, chain, record, known) ||
        !(chain->result = new_values(size, chain->out)))
        return;
    Key below = record.base_keys[0];
    if (chain->steps > 1)
        chain->entry = Py_BuildValue("OKIOKIN", Py_None, key.table, key.slot, chain->result,
                                     below.table, below.slot, new_values(size, chain->out + 1));
    else
        chain->entry =
            Py_BuildValue(record.bases ? "OKIOKIO" : "OKIO", Py_None, key.table, key.slot,
                          chain->result, below.table, below.slot, at_hand(known, below, size));
    for (size_t at = 0; at < size && chain->entry; at += CHUNK_BYTES)
        if (!add_task(&reading->call, chain, chain->chunks_left++,
                      chain->steps * (MIN(CHUNK_BYTES, size - at) / 2 + 1024)))
            return;
}

/* All steps at once, while the chunk is in the processor's cache. */
static int is_decoded(const Chain *chain, size_t number, Scratch *scratch) {
    size_t at = number * CHUNK_BYTES;
    const u8 *last = moved(chain->values.last, at), *before = moved(chain->values.before, at);
    Values to = {.kind = chain->values.kind, .size = MIN(CHUNK_BYTES, chain->values.size - at)};
    for (size_t step = chain->steps; step--;) {
        const Record *record = chain->reading->records + chain->first + step;
        const u8 *listed = record->chunks + number * LISTED_BYTES;
        u64 offset = read64(listed), end = record->key.table;
        size_t length = read32(listed + 8);
        to.data = step < 2 ? chain->out[step] + at : (u8 *)scratch->decoder.spare[step % 3];
        to.last = record->bases > 0 ? last : NULL, to.before = record->bases > 1 ? before : NULL;
        int is_raw = record->codec == RAW;
        u8 *chunk = is_raw ? to.data : scratch->decoder.chunk;
        if ((is_raw ? length != to.size : length > to.size + 1) || offset > end ||
            length > end - offset ||
            pread(chain->reading->file, chunk, length, (off_t)offset) != (ssize_t)length ||
            path->checksum(chunk, length) != read64(listed + 12) ||
            (!is_raw && path->decode(&to, chunk, length, scratch->decoder.planes)))
            return 0;
        before = last, last = to.data;
    }
    return 1;
}

/* The thread that ends a tensor checks it, while the others go on to the next. */
static void decode_chain(const Task *task, Scratch *scratch) {
    Chain *chain = task->owner;
    if (!is_decoded(chain, task->number, scratch))
        __atomic_store_n(&chain->has_failed, 1, __ATOMIC_RELAXED);
    if (__atomic_sub_fetch(&chain->chunks_left, 1, __ATOMIC_ACQ_REL))
        return;
    const Record *records = chain->reading->records + chain->first;
    for (size_t i = 0; i < MIN(chain->steps, 2) && !chain->has_failed; i++)
        chain->has_failed = path->checksum(chain->out[i], chain->values.size) != records[i].digest;
}

static int start_chain(Reading *reading, Chain *chain, PyObject *wanted, PyObject *ref,
                       PyObject *recent) {
    Py_ssize_t size;
    unsigned slot;
    Key key;
    Known known = {0};
    PyObject *chunks = Py_None;
    if (!PyArg_ParseTuple(wanted, "IOin", &slot, &chain->lineage, &chain->values.kind, &size) ||
        !make_key(&key, ref, slot))
        return 0;
    if (size <= 0 || (chain->values.kind != KINDS && !check_kind(chain->values.kind, (size_t)size)))
        return !PyErr_Occurred();
    chain->reading = reading, chain->values.size = (size_t)size;
    PyObject *entry = PyDict_GetItem(recent, chain->lineage);
    Py_XINCREF(entry); /* another thread may replace it while a table is read */
    if (!entry ||
        PyArg_ParseTuple(entry, "OKIO|KIO", &chunks, &known.keys[0].table, &known.keys[0].slot,
                         known.values, &known.keys[1].table, &known.keys[1].slot, known.values + 1))
        plan_chain(reading, chain, key, chunks == Py_None ? &known : &(Known){0});
    Py_XDECREF(entry);
    return !PyErr_Occurred();
}

static PyObject *read_tensors(PyObject *module, PyObject *arguments) {
    PyObject *list, *ref, *recent, *results = NULL;
    Reading reading = {0};
    int threads;
    if (!PyArg_ParseTuple(arguments, "O!OOO!iii", &PyList_Type, &list, &ref, &reading.tables,
                          &PyDict_Type, &recent, &reading.file, &reading.longest, &threads))
        return NULL;
    Py_ssize_t count = PyList_Size(list);
    Chain *all = items_for(list, sizeof *all);
    int ok = all != NULL;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = start_chain(&reading, all + i, PyList_GetItem(list, i), ref, recent);
    if (ok && run_tasks(decode_chain, reading.call.tasks, reading.call.count, threads))
        results = PyList_New(count);
    for (Py_ssize_t i = 0; all && i < count; i++) {
        Chain *one = all + i;
        int is_good = one->result && !one->has_failed;
        if (results && is_good && one->entry && PyDict_SetItem(recent, one->lineage, one->entry))
            Py_CLEAR(results);
        if (results)
            PyList_SetItem(results, i, Py_BuildValue("O", is_good ? one->result : Py_None));
        Py_XDECREF(one->entry);
        Py_XDECREF(one->result);
    }
    give_back(&reading.call), free(reading.records), free(all), (void)module;
    return results;
}
