/* Copying a frame out of a model. memcpy sees one tensor at a time, takes it for small, and first
   reads each line that it overwrites into the cache. Streaming stores do not. */

#ifdef HAS_X86_PATHS
/* Whole lines, to an address that starts one. */
__attribute__((target("avx"))) static void stream(u8 *to, const u8 *from, size_t size) {
    for (size_t at = 0; at < size; at += sizeof(__m256i))
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
    _mm_sfence(); /* another thread reads them next */
}
#endif

static void copy_bytes(u8 *to, const u8 *from, size_t size) {
    size_t done = 0;
#ifdef HAS_X86_PATHS
    enum { LINE = 64 };
    if (__builtin_cpu_supports("avx")) {
        size_t head = MIN(size, -(uintptr_t)to % LINE), lines = (size - head) / LINE * LINE;
        memcpy(to, from, head);
        stream(to + head, from + head, lines);
        done = head + lines;
    }
#endif
    memcpy(to + done, from + done, size - done);
}

typedef struct {
    u8 *to;
    const u8 *from;
    size_t size;
} Copy;

static void copy_chunk(const Task *task, Scratch *scratch) {
    const Copy *whole = task->owner;
    size_t at = task->number * CHUNK_BYTES;
    copy_bytes(whole->to + at, whole->from + at, MIN(CHUNK_BYTES, whole->size - at));
    (void)scratch;
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    PyObject *out, *data;
    Copy whole = {.size = ANY_SIZE};
    Call call = {0};
    int threads, ok = PyArg_ParseTuple(arguments, "OOi", &out, &data, &threads) &&
                      borrow(&call, out, PyBUF_WRITABLE, &whole.size, &whole.to) &&
                      borrow(&call, data, PyBUF_SIMPLE, &whole.size, &whole.from);
    for (size_t at = 0; ok && at < whole.size; at += CHUNK_BYTES)
        ok = add_task(&call, &whole, at / CHUNK_BYTES, CHUNK_BYTES / 8);
    ok = ok && run_tasks(copy_chunk, call.tasks, call.count, threads);
    give_back(&call), (void)module;
    return ok ? Py_BuildValue("") : NULL;
}
