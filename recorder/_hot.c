/* The work that is done for every tensor and every record, where it has been done before.
 *
 * Nothing is decided here. Each function stands in for a Python one, remembers that one's answers,
 * and calls it for all that is new or unusual. So the records are the same without this module.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

#define MOST_DIMS 5
#define MOST_FIELDS 24
#define TABLE_BITS 14
/* PyTorch takes 2 ms to refuse a tensor, such as a sparse one, so the next ones skip asking. */
#define SKIPPED_AFTER_REFUSAL 2000
/* A tensor whose storage was freed has its offset for an address, and none is this large. */
#define LARGEST_OFFSET ((uint64_t)1 << 40)

#define FIELD(object, offset) (*(PyObject **)((char *)(object) + (offset)))

/* The layouts that version 1 of DLPack fixes. Through them no header of PyTorch's is needed. */
enum { ON_HOST = 1, UNSIGNED = 1, COMPLEX = 5 };

typedef struct {
    void *data;
    int32_t device_type, device, dims;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} View;

typedef struct {
    uint32_t major, minor;
    void *others[4];
    int (*view)(void *tensor, View *view);
} Exchange;

static PyObject *IS_NEG, *STORAGE_OFFSET, *DTYPE;

static uint64_t stir(uint64_t hash, uint64_t word) {
    return (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15u;
}

/* Where the instances of a class with `__slots__` keep an attribute. 0 after an error. */
static Py_ssize_t offset_of(PyObject *kind, const char *name) {
    PyObject *found = name && !PyErr_Occurred() ? PyObject_GetAttrString(kind, name) : NULL;
    Py_ssize_t offset = 0;
    if (found && Py_IS_TYPE(found, &PyMemberDescr_Type))
        offset = ((PyMemberDescrObject *)found)->d_member->offset;
    else if (found)
        PyErr_Format(PyExc_TypeError, "%s is not in __slots__", name);
    Py_XDECREF(found);
    return offset;
}

static Py_ssize_t offsets_of(PyObject *kind, PyObject *names, Py_ssize_t *offsets) {
    Py_ssize_t count = PyTuple_GET_SIZE(names);
    if (count > MOST_FIELDS) PyErr_SetString(PyExc_ValueError, "too many fields");
    for (Py_ssize_t at = 0; at < count && !PyErr_Occurred(); at++)
        offsets[at] = offset_of(kind, PyUnicode_AsUTF8(PyTuple_GET_ITEM(names, at)));
    return count;
}

/* A function with a state. It is made once, at import, so the state and `held` are never freed. */
static PyObject *bound(PyMethodDef *method, void *state, PyObject *held) {
    PyObject *self = PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(state);
    PyObject *function = self ? PyCFunction_New(method, self) : NULL;
    Py_XDECREF(self);
    Py_INCREF(held);
    return function;
}

/* Tensors */

typedef struct {
    PyObject *role, *dtype; /* both live for ever. No role: the tensor is only described. */
    int32_t device_type, device, dims, number_type;
    int64_t sizes[2 * MOST_DIMS];
} Key;

typedef struct {
    Key key;
    PyObject *site;
} Known;

/* The fields of `Slot` that are read here. Its placement is the last. */
enum { NAME = 0, ROLE = 1, SHAPE = 3, STRIDES = 5 };

typedef struct {
    const Exchange *exchange;
    PyObject *plain[2], *is_dense, *read_dense, *describe, *read_later, *defers_on_host;
    PyObject *digest_memory, *blank, *next_id;
    Py_ssize_t site_at, digest_at, id_at;
    int skipped;
    Known known[1 << TABLE_BITS];
} Reader;

/* Whether it is a dense tensor with memory. If not, it may still be dense. -1 after an error. */
static int look_at(Reader *reader, PyObject *tensor, View *view) {
    PyObject *kind = (PyObject *)Py_TYPE(tensor);
    if (kind != reader->plain[0] && kind != reader->plain[1]) return 0;
    if (reader->skipped) return reader->skipped--, 0;
    if (reader->exchange->view(tensor, view)) {
        PyErr_Clear();
        return reader->skipped = SKIPPED_AFTER_REFUSAL, 0;
    }
    if (!view->data || view->byte_offset || (view->dims && !view->strides)) return 0;
    if ((uintptr_t)view->data >= LARGEST_OFFSET) return 1;
    PyObject *found = PyObject_CallMethodNoArgs(tensor, STORAGE_OFFSET);
    if (!found) return -1;
    uint64_t offset = PyLong_AsUnsignedLongLong(found);
    Py_DECREF(found);
    return PyErr_Occurred() ? -1 : (uintptr_t)view->data != offset * (view->bits * view->lanes / 8);
}

/* The table's place for this tensor's site. NULL if it has none, or after an error. */
static Known *place_of(Reader *reader, PyObject *name, PyObject *tensor, PyObject *role,
                       View *view, Key *key) {
    if (!PyUnicode_CheckExact(name) || look_at(reader, tensor, view) < 1) return NULL;
    if (view->dims > MOST_DIMS || view->code == COMPLEX) return NULL; /* it may be a lazy conj() */
    memset(key, 0, sizeof *key);
    key->role = role, key->device_type = view->device_type, key->device = view->device;
    key->dims = view->dims, key->number_type = view->code << 24 | view->bits << 16 | view->lanes;
    uint64_t hash = stir(PyObject_Hash(name), (uintptr_t)role + key->number_type + view->device);
    for (int dim = 0; dim < view->dims; dim++) {
        key->sizes[2 * dim] = view->shape[dim], key->sizes[2 * dim + 1] = view->strides[dim];
        hash = stir(stir(hash, view->shape[dim]), view->strides[dim]);
    }
    if (view->code <= UNSIGNED && view->bits <= 8) { /* DLPack calls uint4 a byte too */
        if (!(key->dtype = PyObject_GetAttr(tensor, DTYPE))) return NULL;
        Py_DECREF(key->dtype);
    }
    /* Of two neighbours, the one that has it or is free. If neither, the first gives way. */
    Known *first = &reader->known[hash >> (64 - TABLE_BITS) & ~1];
    for (Known *known = first; known < first + 2; known++)
        if (!known->site || (!memcmp(&known->key, key, sizeof *key) &&
                             PyObject_RichCompareBool(PyTuple_GET_ITEM(known->site, NAME), name, Py_EQ)))
            return known;
    Py_CLEAR(first->site);
    return first;
}

static PyObject *remember(Reader *reader, Known *known, const Key *key, PyObject *slot) {
    if (!known || !slot) return slot;
    PyObject *site = FIELD(slot, reader->site_at);
    if (!key->role || PyTuple_GET_ITEM(site, ROLE) == key->role) {
        known->key = *key;
        Py_XSETREF(known->site, Py_NewRef(site));
    }
    return slot;
}

/* Takes over the references to `site` and `digest`. The other attributes are the blank slot's. */
static PyObject *new_slot(Reader *reader, PyObject *site, PyObject *digest) {
    PyTypeObject *kind = Py_TYPE(reader->blank);
    PyObject *id = digest ? PyObject_CallNoArgs(reader->next_id) : NULL;
    PyObject *slot = id ? kind->tp_alloc(kind, 0) : NULL;
    if (!slot) {
        Py_DECREF(site);
        Py_XDECREF(digest);
        Py_XDECREF(id);
        return NULL;
    }
    FIELD(slot, reader->site_at) = site, FIELD(slot, reader->digest_at) = digest;
    FIELD(slot, reader->id_at) = id;
    for (Py_ssize_t at = sizeof(PyObject); at < kind->tp_basicsize; at += sizeof(PyObject *))
        if (!FIELD(slot, at)) FIELD(slot, at) = Py_XNewRef(FIELD(reader->blank, at));
    return slot;
}

/* Takes over the reference. -1 after an error. */
static int is_true(PyObject *answer) {
    int truth = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return truth;
}

static PyObject *is_dense(PyObject *self, PyObject *tensor) {
    Reader *reader = PyLong_AsVoidPtr(self);
    View view;
    int found = look_at(reader, tensor, &view);
    if (found) return found < 0 ? NULL : Py_NewRef(Py_True);
    return PyObject_CallOneArg(reader->is_dense, tensor);
}

static PyObject *describe(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Reader *reader = PyLong_AsVoidPtr(self);
    View view;
    Key key;
    Known *known = count == 2 ? place_of(reader, args[0], args[1], NULL, &view, &key) : NULL;
    if (PyErr_Occurred()) return NULL;
    if (known && known->site) return new_slot(reader, Py_NewRef(known->site), PyLong_FromLong(0));
    return remember(reader, known, &key, PyObject_Vectorcall(reader->describe, args, count, NULL));
}

static PyObject *read_known(Reader *reader, PyObject *site, PyObject *tensor, const View *view) {
    int is_later = view->device_type != ON_HOST;
    if (!is_later && (is_later = is_true(PyObject_CallNoArgs(reader->defers_on_host))) < 0)
        return NULL;
    if (is_later) return PyObject_CallFunctionObjArgs(reader->read_later, site, tensor, NULL);
    PyObject *memory[] = {PyLong_FromVoidPtr(view->data), PyLong_FromLong(view->bits * view->lanes / 8),
                          PyTuple_GET_ITEM(site, SHAPE), PyTuple_GET_ITEM(site, STRIDES)};
    if (!memory[0]) return NULL;
    PyObject *digest = PyObject_Vectorcall(reader->digest_memory, memory, 4, NULL);
    Py_DECREF(memory[0]);
    Py_DECREF(memory[1]);
    return new_slot(reader, Py_NewRef(site), digest);
}

static PyObject *read_dense(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Reader *reader = PyLong_AsVoidPtr(self);
    View view;
    Key key;
    Known *known = NULL;
    if (count >= 3 && !is_true(PyObject_CallMethodNoArgs(args[1], IS_NEG)))
        known = place_of(reader, args[0], args[1], args[2], &view, &key);
    if (PyErr_Occurred()) return NULL;
    if (known && known->site) {
        PyObject *site = known->site, *placement = count > 3 ? args[3] : Py_None;
        PyObject *last = PyTuple_GET_ITEM(site, PyTuple_GET_SIZE(site) - 1);
        /* A replica is read as any tensor is, and a shard is not. */
        if (PyObject_RichCompareBool(placement, last, Py_EQ) == 1 &&
            (last == Py_None || PyObject_RichCompareBool(PyTuple_GET_ITEM(last, 0),
                                                         PyTuple_GET_ITEM(site, SHAPE), Py_EQ) == 1)) {
            Py_INCREF(site); /* another thread may take its place in the table */
            PyObject *slot = read_known(reader, site, args[1], &view);
            Py_DECREF(site);
            return slot;
        }
    }
    if (PyErr_Occurred()) return NULL;
    return remember(reader, known, &key, PyObject_Vectorcall(reader->read_dense, args, count, NULL));
}

static PyMethodDef READER[] = {
    {"is_dense", is_dense, METH_O, NULL},
    {"describe", (PyCFunction)(void (*)(void))describe, METH_FASTCALL, NULL},
    {"read_dense", (PyCFunction)(void (*)(void))read_dense, METH_FASTCALL, NULL},
};

static PyObject *tensor_functions(PyObject *module, PyObject *args) {
    Reader *reader = calloc(1, sizeof *reader);
    PyObject *capsule;
    if (!reader) return PyErr_NoMemory();
    if (!PyArg_ParseTuple(args, "O(OO)OOOOOOOO", &capsule, &reader->plain[0], &reader->plain[1],
                          &reader->is_dense, &reader->describe, &reader->read_dense,
                          &reader->read_later, &reader->defers_on_host, &reader->digest_memory,
                          &reader->blank, &reader->next_id))
        return free(reader), NULL;
    reader->exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!reader->exchange || reader->exchange->major != 1 || !reader->exchange->view) {
        PyErr_Clear();
        PyObject *given = PyTuple_Pack(3, reader->is_dense, reader->describe, reader->read_dense);
        return free(reader), given;
    }
    PyObject *kind = (PyObject *)Py_TYPE(reader->blank);
    reader->site_at = offset_of(kind, "site"), reader->digest_at = offset_of(kind, "digest");
    reader->id_at = offset_of(kind, "id");
    return Py_BuildValue("NNN", bound(&READER[0], reader, args), bound(&READER[1], reader, args),
                         bound(&READER[2], reader, args));
}

/* Records */

typedef struct {
    PyObject *append, *record_kind, *slot_kind, *record_site;
    Py_ssize_t site_fields[MOST_FIELDS], site_count, slot_fields[MOST_FIELDS], slot_count;
    Py_ssize_t inputs_at, outputs_at, id_at;
    PyObject *sites[1 << TABLE_BITS]; /* a record's site is the tuple of its fields */
} Appender;

static PyObject *site_of(Appender *appender, PyObject *record) {
    PyObject *fields[MOST_FIELDS];
    Py_ssize_t count = appender->site_count;
    uint64_t hash = 0;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *field = fields[at] = FIELD(record, appender->site_fields[at]);
        /* What is neither text nor a tuple is a constant: None, a bool, or an enum's member. */
        int by_value = PyUnicode_CheckExact(field) || PyTuple_CheckExact(field);
        hash = stir(hash, by_value ? (uint64_t)PyObject_Hash(field) : (uintptr_t)field);
    }
    if (PyErr_Occurred()) return NULL;
    PyObject **first = &appender->sites[hash >> (64 - TABLE_BITS) & ~1];
    for (int way = 0; way < 2 && first[way]; way++) {
        Py_ssize_t at = 0;
        for (; at < count; at++) {
            PyObject *known = PyTuple_GET_ITEM(first[way], at);
            if (known != fields[at] && PyObject_RichCompareBool(known, fields[at], Py_EQ) < 1) break;
        }
        if (at == count) return Py_NewRef(first[way]);
    }
    if (PyErr_Occurred()) return NULL;
    PyObject *site = PyObject_Vectorcall(appender->record_site, fields, count, NULL);
    if (site) {
        Py_XSETREF(first[1], first[0]);
        first[0] = Py_NewRef(site);
    }
    return site;
}

static int holds_slots(Appender *appender, PyObject *list) {
    if (!PyList_CheckExact(list)) return 0;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(list); at++)
        if ((PyObject *)Py_TYPE(PyList_GET_ITEM(list, at)) != appender->slot_kind) return 0;
    return 1;
}

/* Takes over the reference. */
static int push(PyObject *column, PyObject *cell) {
    int failed = !cell || PyList_Append(column, cell);
    Py_XDECREF(cell);
    return failed;
}

static PyObject *append(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Appender *appender = PyLong_AsVoidPtr(self);
    Py_ssize_t width = appender->slot_count;
    if (count != 2 || (PyObject *)Py_TYPE(args[0]) != appender->record_kind ||
        !PyTuple_CheckExact(args[1]) || PyTuple_GET_SIZE(args[1]) != width + 4)
        return PyObject_Vectorcall(appender->append, args, count, NULL);
    PyObject *record = args[0], **columns = PySequence_Fast_ITEMS(args[1]);
    PyObject *site = site_of(appender, record);
    if (!site) return NULL;
    PyObject *sides[] = {FIELD(record, appender->inputs_at), FIELD(record, appender->outputs_at)};
    if (!holds_slots(appender, sides[0]) || !holds_slots(appender, sides[1])) {
        Py_DECREF(site);
        return PyObject_Vectorcall(appender->append, args, count, NULL);
    }
    if (push(columns[width], site)) return NULL;
    for (int side = 0; side < 2; side++)
        for (Py_ssize_t at = 0; at < PyList_GET_SIZE(sides[side]); at++)
            for (Py_ssize_t column = 0; column < width; column++) {
                PyObject *slot = PyList_GET_ITEM(sides[side], at);
                if (PyList_Append(columns[column], FIELD(slot, appender->slot_fields[column])))
                    return NULL;
            }
    if (PyList_Append(columns[width + 1], FIELD(record, appender->id_at)) ||
        push(columns[width + 2], PyLong_FromSsize_t(PyList_GET_SIZE(sides[0]))) ||
        push(columns[width + 3], PyLong_FromSsize_t(PyList_GET_SIZE(columns[0]))))
        return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef APPEND = {"append", (PyCFunction)(void (*)(void))append, METH_FASTCALL, NULL};

static PyObject *append_function(PyObject *module, PyObject *args) {
    Appender *appender = calloc(1, sizeof *appender);
    PyObject *site_fields, *slot_fields;
    if (!appender) return PyErr_NoMemory();
    if (!PyArg_ParseTuple(args, "OOO!OO!O", &appender->append, &appender->record_kind, &PyTuple_Type,
                          &site_fields, &appender->slot_kind, &PyTuple_Type, &slot_fields,
                          &appender->record_site))
        return free(appender), NULL;
    appender->site_count = offsets_of(appender->record_kind, site_fields, appender->site_fields);
    appender->slot_count = offsets_of(appender->slot_kind, slot_fields, appender->slot_fields);
    appender->inputs_at = offset_of(appender->record_kind, "inputs");
    appender->outputs_at = offset_of(appender->record_kind, "outputs");
    appender->id_at = offset_of(appender->record_kind, "id");
    return bound(&APPEND, appender, args);
}

static PyMethodDef methods[] = {
    {"tensor_functions", tensor_functions, METH_VARARGS, "is_dense, describe and read_dense"},
    {"append_function", append_function, METH_VARARGS, "what adds a record to the columns"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_hot", NULL, -1, methods};

PyMODINIT_FUNC PyInit__hot(void) {
    IS_NEG = PyUnicode_InternFromString("is_neg");
    STORAGE_OFFSET = PyUnicode_InternFromString("storage_offset");
    DTYPE = PyUnicode_InternFromString("dtype");
    return PyErr_Occurred() ? NULL : PyModule_Create(&module);
}
