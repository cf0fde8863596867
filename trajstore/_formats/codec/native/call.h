/* What one call borrows from Python and allocates, so that it can give all back in one place. */

enum { HELD = 64 };

typedef struct Held {
    struct Held *earlier;
    int count;
    Py_buffer views[HELD];
} Held;

typedef struct {
    Held *held;
    Task *tasks;
    size_t count, room;
} Call;

/* Points `to` at the object's bytes, or at NULL for None. A `size` of ANY_SIZE is filled in. */
#define ANY_SIZE ((size_t)-1)
static int borrow(Call *call, PyObject *object, int flags, size_t *size, void *to) {
    void *bytes = NULL;
    if (object != Py_None || *size == ANY_SIZE) {
        if (!call->held || call->held->count == HELD) {
            Held *more = malloc(sizeof *more);
            if (!more)
                return PyErr_NoMemory(), 0;
            more->earlier = call->held, more->count = 0, call->held = more;
        }
        Py_buffer *view = call->held->views + call->held->count;
        if (PyObject_GetBuffer(object, view, flags))
            return 0;
        call->held->count++;
        if (*size != ANY_SIZE && *size != (size_t)view->len)
            return PyErr_SetString(PyExc_ValueError, "arrays of different sizes"), 0;
        *size = (size_t)view->len, bytes = view->buf;
    }
    memcpy(to, &bytes, sizeof bytes);
    return 1;
}

static int add_task(Call *call, void *owner, size_t number, size_t cost) {
    if (call->count == call->room) {
        Task *more = realloc(call->tasks, (call->room = 2 * call->room + 64) * sizeof *more);
        if (!more)
            return PyErr_NoMemory(), 0;
        call->tasks = more;
    }
    /* Even an empty one takes some time. */
    call->tasks[call->count++] = (Task){owner, number, cost + 256, NULL};
    return 1;
}

/* Runs the tasks. Returns their results, of `size` bytes each, as one bytes object. */
static PyObject *finish(Call *call, void (*run)(const Task *, Scratch *), size_t size,
                        int threads) {
    PyObject *results = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(call->count * size));
    if (!results || !call->count)
        return results;
    char *first = PyBytes_AsString(results);
    for (size_t i = 0; i < call->count; i++)
        call->tasks[i].result = first + i * size;
    if (!run_tasks(run, call->tasks, call->count, threads))
        Py_CLEAR(results);
    return results;
}

static void give_back(Call *call) {
    for (Held *held; (held = call->held); free(held)) {
        while (held->count)
            PyBuffer_Release(held->views + --held->count);
        call->held = held->earlier;
    }
    free(call->tasks);
}

/* One zeroed item for each element of a list. */
static void *items_for(PyObject *list, size_t size) {
    void *items = calloc((size_t)PyList_Size(list) + 1, size);
    return items ? items : PyErr_NoMemory();
}

static int check_kind(int kind, size_t size) {
    if (kind >= 0 && kind < KINDS && size % item_size(kind) == 0)
        return 1;
    return PyErr_SetString(PyExc_ValueError, "its size does not fit its type"), 0;
}
