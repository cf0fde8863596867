/* The kernel as a Python module. _kernel.pyi describes its functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>

#include "kernel.h"
#include "parallel.h"
#include "call.h"
#include "copying.h"

enum { PATHS = 3 };
static const Path *paths[PATHS], *path; /* the fastest last; NULL where it cannot run */

INLINE const u8 *moved(const u8 *array, size_t by) {
    return array ? array + by : NULL;
}

/* Surveying whole tensors. */

typedef struct {
    int kind, is_measured;
    size_t size;
    const u8 *data;
} Surveyed;

typedef struct {
    u64 digest, is_repetitive;
    Moments moments;
} Survey;

/* Whether a sample holds few distinct values, zero aside: as in a mask, or after clustering. */
static int is_repetitive(const u8 *data, size_t n, size_t item) {
    enum { SAMPLED = 256, FEW = 24 };
    u64 seen[FEW];
    size_t distinct = 0, filled = 0, gap = n / SAMPLED;
    for (size_t i = 0; i < SAMPLED && gap >= 4 && item >= 4; i++) {
        const u8 *at = data + (i * gap + i * 7919 % gap) * item;
        u64 word = item == 4 ? (u64)read32(at) << 32 : read64(at);
        size_t known = 0;
        while (known < distinct && seen[known] != word)
            known++;
        if (known == FEW)
            return 0;
        seen[known] = word, distinct += known == distinct, filled += word << 1 != 0;
    }
    return filled >= 2 * FEW;
}

static void survey_tensor(const Task *task, Scratch *scratch) {
    const Surveyed *of = task->owner;
    Survey survey = {.digest = path->checksum(of->data, of->size)};
    size_t item = item_size(of->kind);
    survey.is_repetitive = (u64)is_repetitive(of->data, of->size / item, item);
    if (of->is_measured && of->kind > E5)
        survey.moments = path->measure(of->kind, of->data, NULL, of->size, NULL);
    memcpy(task->result, &survey, sizeof survey);
    (void)scratch;
}

static PyObject *survey(PyObject *module, PyObject *arguments) {
    PyObject *list, *data, *result = NULL;
    int threads;
    if (!PyArg_ParseTuple(arguments, "O!i", &PyList_Type, &list, &threads))
        return NULL;
    Call call = {0};
    Surveyed *all = items_for(list, sizeof *all);
    int ok = all != NULL;
    for (Py_ssize_t i = 0, count = PyList_Size(list); ok && i < count; i++) {
        Surveyed *one = all + i;
        one->size = ANY_SIZE;
        ok = PyArg_ParseTuple(PyList_GetItem(list, i), "iOp", &one->kind, &data,
                              &one->is_measured) &&
             borrow(&call, data, PyBUF_SIMPLE, &one->size, &one->data) &&
             check_kind(one->kind, one->size) && add_task(&call, one, 0, one->size / 8);
    }
    if (ok)
        result = finish(&call, survey_tensor, sizeof(Survey), threads);
    give_back(&call), free(all), (void)module;
    return result;
}

/* Encoding. */

enum { EXPANSION = 1024 }; /* as in limits.py */

typedef struct {
    Values values;
    int is_raw, is_measured;
    const u8 *past,
        *known; /* the values that updates are measured from, and `Moments` of each chunk */
    const float *floats;
    u8 *out;
    size_t position;
} Encoded;

typedef struct {
    u64 tensor, length, checksum, bases_used, sparse_bytes;
    Moments moments;
} Coded;

INLINE u8 *place_of(const Task *task) {
    return ((const Encoded *)task->owner)->out + task->number * (CHUNK_BYTES + 1);
}

static void encode_chunk(const Task *task, Scratch *scratch) {
    const Encoded *of = task->owner;
    size_t at = task->number * CHUNK_BYTES;
    Values part = of->values;
    part.size = MIN(CHUNK_BYTES, part.size - at), part.first_element += at / item_size(part.kind);
    part.data += at, part.last = moved(part.last, at), part.before = moved(part.before, at);
    u8 *out = place_of(task);
    Coded coded = {.tensor = of->position, .length = part.size};
    int used = 0;
    if (of->is_raw)
        memcpy(out, part.data, part.size);
    else
        coded.length = path->encode(&part, &scratch->encoder, out, &used);
    /* Padding lets a reader refuse any size that the file is too small to hold. */
    while (!used && coded.length * EXPANSION < part.size)
        out[coded.length++] = 0;
    coded.checksum = path->checksum(out, (size_t)coded.length), coded.bases_used = (u64)used;
    coded.sparse_bytes = !of->is_raw && *out == SPARSE ? part.size : 0;
    if (of->is_measured && of->known && !of->is_raw && scratch->encoder.has_changes) {
        Moments known;
        memcpy(&known, of->known + task->number * sizeof known, sizeof known);
        coded.moments = path->measure_changes(&part, &scratch->encoder.sparse, known, of->floats);
    }
    /* Only now: under an error, the data have become what a reader gets. */
    if (of->is_measured && !coded.moments.count)
        coded.moments =
            path->measure(part.kind, part.data, moved(of->past, at), part.size, of->floats);
    memcpy(task->result, &coded, sizeof coded);
}

static int read_encoded(Call *call, PyObject *tuple, Encoded *one) {
    Values *values = &one->values;
    PyObject *data, *last, *before, *past, *floats, *known;
    Py_ssize_t row_length, first;
    size_t table = 256 * sizeof(float);
    values->size = ANY_SIZE;
    if (!PyArg_ParseTuple(tuple, "iOOOOdnnppOO", &values->kind, &data, &last, &before, &past,
                          &values->allowed, &row_length, &first, &one->is_raw, &one->is_measured,
                          &floats, &known) ||
        !borrow(call, data, values->allowed > 0 ? PyBUF_WRITABLE : PyBUF_SIMPLE, &values->size,
                &values->data) ||
        !borrow(call, last, PyBUF_SIMPLE, &values->size, &values->last) ||
        !borrow(call, before, PyBUF_SIMPLE, &values->size, &values->before) ||
        !borrow(call, past, PyBUF_SIMPLE, &values->size, &one->past) ||
        !borrow(call, floats, PyBUF_SIMPLE, &table, &one->floats) ||
        !check_kind(values->kind, values->size))
        return 0;
    size_t known_size = (values->size + CHUNK_BYTES - 1) / CHUNK_BYTES * sizeof(Moments);
    if (!borrow(call, one->past == values->last ? known : Py_None, PyBUF_SIMPLE, &known_size,
                &one->known))
        return 0;
    values->row_length = (size_t)row_length, values->first_element = (size_t)first;
    if ((values->before && !values->last) ||
        (values->kind <= E5 && (values->allowed > 0 || !one->floats)))
        return PyErr_SetString(PyExc_ValueError, "an impossible tensor"), 0;
    return 1;
}

static PyObject *encode(PyObject *module, PyObject *arguments) {
    PyObject *list, *buffer, *result = NULL;
    int threads;
    if (!PyArg_ParseTuple(arguments, "O!Oi", &PyList_Type, &list, &buffer, &threads))
        return NULL;
    Call call = {0};
    Encoded *all = items_for(list, sizeof *all);
    size_t room = ANY_SIZE, used = 0;
    u8 *out = NULL;
    int ok = all && borrow(&call, buffer, PyBUF_WRITABLE, &room, &out);
    for (Py_ssize_t i = 0, count = PyList_Size(list); ok && i < count; i++) {
        ok = read_encoded(&call, PyList_GetItem(list, i), all + i);
        all[i].out = out + used, all[i].position = (size_t)i;
        for (size_t at = 0, size = all[i].values.size; ok && at < size; at += CHUNK_BYTES) {
            size_t part = MIN(CHUNK_BYTES, size - at);
            if ((used += part + 1) > room)
                PyErr_SetString(PyExc_ValueError, "too little room for the chunks");
            ok = used <= room && add_task(&call, all + i, at / CHUNK_BYTES, part);
        }
    }
    if (ok && (result = finish(&call, encode_chunk, sizeof(Coded), threads))) {
        PyThreadState *state = used > THREAD_BYTES * 16 ? PyEval_SaveThread() : NULL;
        for (size_t i = 0; i < call.count; i++) {
            size_t length = (size_t)read64((u8 *)call.tasks[i].result + offsetof(Coded, length));
            out = (u8 *)memmove(out, place_of(call.tasks + i), length) + length;
        }
        if (state)
            PyEval_RestoreThread(state);
    }
    give_back(&call), free(all), (void)module;
    return result;
}

/* Decoding. */

#ifndef _WIN32
#include "chains.h"
#include "reading.h"
#include "patching.h"
#endif

typedef struct {
    Values values;
    const u8 *chunk;
    size_t length;
    const char *fault;
} Lone;

static void decode_lone(const Task *task, Scratch *scratch) {
    Lone *one = task->owner;
    one->fault = path->decode(&one->values, one->chunk, one->length, &scratch->reading.decoder);
}

static PyObject *decode_chunk(PyObject *module, PyObject *arguments) {
    PyObject *chunk, *out, *last = Py_None, *before = Py_None;
    Lone one = {.values.size = ANY_SIZE, .length = ANY_SIZE};
    Values *to = &one.values;
    Call call = {0};
    Task task = {.owner = &one};
    int ok = PyArg_ParseTuple(arguments, "iOO|OO", &to->kind, &chunk, &out, &last, &before) &&
             borrow(&call, chunk, PyBUF_SIMPLE, &one.length, &one.chunk) &&
             borrow(&call, out, PyBUF_WRITABLE, &to->size, &to->data) &&
             borrow(&call, last, PyBUF_SIMPLE, &to->size, &to->last) &&
             borrow(&call, before, PyBUF_SIMPLE, &to->size, &to->before) &&
             check_kind(to->kind, to->size);
    if (ok && (!to->size || to->size > CHUNK_BYTES))
        one.fault = "its size is impossible";
    else
        ok = ok && run_tasks(decode_lone, &task, 1, 1);
    give_back(&call), (void)module;
    if (one.fault)
        PyErr_SetString(PyExc_ValueError, one.fault);
    return ok && !one.fault ? Py_BuildValue("") : NULL;
}

/* Python has no such call. It is only a hint, so errors are left for the sync to report. */
static PyObject *start_writeback(PyObject *module, PyObject *arguments) {
    int file;
    long long offset, length;
    if (!PyArg_ParseTuple(arguments, "iLL", &file, &offset, &length))
        return NULL;
#ifdef SYNC_FILE_RANGE_WRITE
    PyThreadState *state = PyEval_SaveThread();
    sync_file_range(file, offset, length, SYNC_FILE_RANGE_WRITE);
    PyEval_RestoreThread(state);
#endif
    return (void)module, Py_BuildValue("");
}

/* The processor's paths. */

static void choose_path(const char *name) {
    for (int i = 0; i < PATHS; i++)
        if (paths[i] && !strcmp((path = paths[i])->name, name))
            return;
}

static PyObject *use(PyObject *module, PyObject *arguments) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(arguments, "|s", &name))
        return NULL;
    if (name)
        choose_path(name);
    return (void)module, PyUnicode_FromString(path->name);
}

static PyMethodDef functions[] = {
    {"survey", survey, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
#ifndef _WIN32
    {"read", read_tensors, METH_VARARGS, NULL},
    {"patch", patch_tensors, METH_VARARGS, NULL},
#endif
    {"decode_chunk", decode_chunk, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"start_writeback", start_writeback, METH_VARARGS, NULL},
    {"use", use, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    paths[0] = &portable_path, paths[1] = find_avx2_path(), paths[2] = find_avx512_path();
    choose_path("");
    return PyModule_Create(&definition);
}
