/* Turning tensors of one frame into those of another, where they lie. What a tensor holds is known
   by its digest alone, so it may have come from anywhere. */

typedef struct {
    Chain chain;
    PyObject *data;
    unsigned long long digest, earlier_digest; /* of what it holds; 0 if that is not known */
    int is_planned;
} Patched;

static int find_held_bases(Reading *reading, Chain *chain, const Record *record, void *context) {
    const Patched *tensor = context;
    Record bases[2] = {{.digest = 0}};
    for (int i = 0; i < record->bases; i++)
        if (!find_record(reading->tables, record->base_keys[i], chain->values.size, bases + i))
            return 0;
    if (!tensor->digest || bases[0].digest != tensor->digest)
        return record->bases == 1 && bases[0].codec == IN_BASE &&
               read_in_base(reading, chain, bases[0].key, tensor->data);
    if (record->bases == 2 && !(chain->earlier && bases[1].digest == tensor->earlier_digest))
        return 0;
    chain->values.last = chain->out[0];
    chain->values.before = record->bases == 2 ? chain->earlier : NULL;
    return 1;
}

static void plan_patching(Reading *reading, Patched *tensor, Key key) {
    Chain *chain = &tensor->chain;
    Record record, base = {.digest = 0};
    if (!find_origin(reading->tables, key, chain->values.size, &record))
        return;
    chain->expected[0] = record.digest, chain->is_in_place = 1;
    if (record.digest != tensor->digest) {
        if (!follow_bases(reading, chain, record, find_held_bases, tensor) ||
            (record.bases &&
             !find_record(reading->tables, record.base_keys[0], chain->values.size, &base)))
            return;
        tensor->earlier_digest = base.digest;
    }
    tensor->is_planned = add_chunks(reading, chain);
}

static int start_patching(Reading *reading, Patched *tensor, PyObject *tuple, PyObject *ref) {
    Chain *chain = &tensor->chain;
    Values *values = &chain->values;
    PyObject *earlier;
    unsigned slot;
    Key key;
    values->size = ANY_SIZE;
    if (!PyArg_ParseTuple(tuple, "IiOKOKp", &slot, &values->kind, &tensor->data, &tensor->digest,
                          &earlier, &tensor->earlier_digest, &chain->holds_trend) ||
        !make_key(&key, ref, slot) ||
        !borrow(&reading->call, tensor->data, PyBUF_WRITABLE, &values->size, chain->out))
        return 0;
    size_t size =
        chain->holds_trend ? (values->size + TREND_SHARE - 1) / TREND_SHARE : values->size;
    if (earlier != Py_None && chain->holds_trend && item_size(values->kind) != 2)
        return PyErr_SetString(PyExc_ValueError, "only a float of two bytes has a trend"), 0;
    if (borrow(&reading->call, earlier, PyBUF_WRITABLE, &size, &chain->earlier) &&
        start_chain(reading, chain))
        plan_patching(reading, tensor, key);
    return !PyErr_Occurred();
}

static PyObject *patch_tensors(PyObject *module, PyObject *arguments) {
    PyObject *list, *ref, *results = NULL;
    Reading reading = {0};
    int threads;
    if (!PyArg_ParseTuple(arguments, "O!OOiii", &PyList_Type, &list, &ref, &reading.tables,
                          &reading.file, &reading.longest, &threads))
        return NULL;
    Py_ssize_t count = PyList_Size(list);
    Patched *all = items_for(list, sizeof *all);
    int ok = all != NULL;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = start_patching(&reading, all + i, PyList_GetItem(list, i), ref);
    if (ok && decode_chains(&reading, threads))
        results = PyList_New(count);
    for (Py_ssize_t i = 0; results && i < count; i++) {
        const Patched *one = all + i;
        unsigned long long is_right = !one->chain.has_failed;
        PyObject *result =
            Py_BuildValue(one->is_planned ? "KK" : "", is_right * one->chain.expected[0],
                          is_right * one->earlier_digest);
        if (!result || PyList_SetItem(results, i, result))
            Py_CLEAR(results);
    }
    end_reading(&reading), free(all), (void)module;
    return results;
}
