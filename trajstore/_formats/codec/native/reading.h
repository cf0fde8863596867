/* Reading whole tensors into new memory, from what decoder.py remembers of earlier frames. */

/* What decoder.py remembers of a tensor: its last values, and those of their newest base. */
typedef struct {
    Key keys[2];
    PyObject *values[2];
} Known;

typedef struct {
    Chain chain;
    Known known;
    PyObject *base; /* the values that the chain starts from */
    PyObject *lineage, *entry, *result;
} Wanted;

static PyObject *at_hand(const Known *known, Key key, size_t size) {
    for (int i = 0; i < 2 && known->values[i]; i++)
        if (is_same_key(known->keys[i], key) && PyObject_Size(known->values[i]) == (Py_ssize_t)size)
            return known->values[i];
    return NULL;
}

static int find_known_bases(Reading *reading, Chain *chain, const Record *record, void *context) {
    Wanted *wanted = context;
    Values *values = &chain->values;
    PyObject *last = at_hand(&wanted->known, record->base_keys[0], values->size), *before = Py_None;
    Record base;
    if (record->bases == 2)
        before = at_hand(&wanted->known, record->base_keys[1], values->size);
    if (last && before)
        return borrow(&reading->call, wanted->base = last, PyBUF_SIMPLE, &values->size,
                      &values->last) &&
               borrow(&reading->call, before, PyBUF_SIMPLE, &values->size, &values->before);
    return record->bases == 1 &&
           find_record(reading->tables, record->base_keys[0], values->size, &base) &&
           base.codec == IN_BASE &&
           (wanted->base = read_in_base(reading, chain, base.key, Py_None));
}

/* Large ones come from Python, which may have memory to use again. */
static PyObject *new_values(Reading *reading, size_t size, u8 **bytes) {
    enum { LENT_BYTES = 256 << 10 }; /* as in buffers.py */
    if (size < LENT_BYTES) {
        PyObject *values = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
        *bytes = values ? (u8 *)PyBytes_AsString(values) : NULL;
        return values;
    }
    PyObject *values = PyObject_CallMethod(reading->tables, "new_values", "n", (Py_ssize_t)size);
    if (values && !borrow(&reading->call, values, PyBUF_WRITABLE, &size, bytes))
        Py_CLEAR(values);
    return values;
}

/* Leaves `result` NULL for a tensor that it cannot do. */
static void plan_reading(Reading *reading, Wanted *wanted, Key key) {
    Chain *chain = &wanted->chain;
    size_t size = chain->values.size;
    Record record;
    if (!find_record(reading->tables, key, size, &record))
        return;
    key = record.codec == SAME ? record.base_keys[0] : key;
    if ((wanted->result = at_hand(&wanted->known, key, size))) {
        Py_INCREF(wanted->result);
        return;
    }
    if ((record.codec == SAME && !find_record(reading->tables, key, size, &record)) ||
        !follow_bases(reading, chain, record, find_known_bases, wanted) ||
        !(wanted->result = new_values(reading, size, chain->out)))
        return;
    Key below = record.base_keys[0];
    for (size_t i = 0; i < MIN(chain->steps, 2); i++)
        chain->expected[i] = reading->records[chain->first + i].digest;
    if (chain->steps > 1)
        wanted->entry =
            Py_BuildValue("OKIOKIN", Py_None, key.table, key.slot, wanted->result, below.table,
                          below.slot, new_values(reading, size, chain->out + 1));
    else
        wanted->entry =
            Py_BuildValue(record.bases ? "OKIOKIO" : "OKIO", Py_None, key.table, key.slot,
                          wanted->result, below.table, below.slot, wanted->base);
    if (wanted->entry)
        add_chunks(reading, chain);
}

static int start_reading(Reading *reading, Wanted *wanted, PyObject *tuple, PyObject *ref,
                         PyObject *recent) {
    Py_ssize_t size;
    unsigned slot;
    Key key;
    Known *known = &wanted->known;
    PyObject *chunks = Py_None;
    if (!PyArg_ParseTuple(tuple, "IOin", &slot, &wanted->lineage, &wanted->chain.values.kind,
                          &size) ||
        !make_key(&key, ref, slot))
        return 0;
    wanted->chain.values.size = (size_t)MAX(size, 0);
    if (!start_chain(reading, &wanted->chain))
        return !PyErr_Occurred();
    PyObject *entry = PyDict_GetItem(recent, wanted->lineage);
    Py_XINCREF(entry); /* another thread may replace it while a table is read */
    if (!entry || PyArg_ParseTuple(entry, "OKIO|KIO", &chunks, &known->keys[0].table,
                                   &known->keys[0].slot, known->values, &known->keys[1].table,
                                   &known->keys[1].slot, known->values + 1)) {
        if (chunks != Py_None)
            known->values[0] = NULL;
        plan_reading(reading, wanted, key);
    }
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
    Wanted *all = items_for(list, sizeof *all);
    int ok = all != NULL;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = start_reading(&reading, all + i, PyList_GetItem(list, i), ref, recent);
    if (ok && decode_chains(&reading, threads))
        results = PyList_New(count);
    for (Py_ssize_t i = 0; all && i < count; i++) {
        Wanted *one = all + i;
        int is_good = one->result && !one->chain.has_failed;
        if (results && is_good && one->entry && PyDict_SetItem(recent, one->lineage, one->entry))
            Py_CLEAR(results);
        if (results)
            PyList_SetItem(results, i, Py_BuildValue("O", is_good ? one->result : Py_None));
        Py_XDECREF(one->entry);
        Py_XDECREF(one->result);
    }
    end_reading(&reading), free(all), (void)module;
    return results;
}
