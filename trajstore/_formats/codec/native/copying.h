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

static PyObject *copy(PyObject *module, PyObject *arguments) {
    Py_buffer out, data;
    if (!PyArg_ParseTuple(arguments, "w*y*", &out, &data))
        return NULL;
    int ok = out.len == data.len;
    if (ok) {
        PyThreadState *state = PyEval_SaveThread();
        copy_bytes(out.buf, data.buf, (size_t)out.len);
        PyEval_RestoreThread(state);
    } else {
        PyErr_SetString(PyExc_ValueError, "arrays of different sizes");
    }
    PyBuffer_Release(&out), PyBuffer_Release(&data), (void)module;
    return ok ? Py_BuildValue("") : NULL;
}
