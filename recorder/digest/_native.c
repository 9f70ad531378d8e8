/* The digest of tracetui/store/digest.py, in one pass over a tensor's memory. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 1024
#define MOST_DIMS 64
#define WORTH_RELEASING_THE_GIL (1 << 20)

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

static uint32_t key_low[BLOCK], key_high[BLOCK];

static inline uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static inline uint64_t key(uint64_t j) { return mix((j + 1) * 0x9E3779B97F4A7C15u) | 1; }

/* Split keys keep every product 32 bits wide, which vector units multiply natively. */
VECTORISED static uint64_t narrow_block(const char *data, size_t words) {
    uint64_t low = 0;
    uint32_t high = 0;
    for (size_t i = 0; i < words; i++) {
        uint32_t word;
        memcpy(&word, data + 4 * i, 4);
        low += (uint64_t)word * key_low[i];
        high += word * key_high[i];
    }
    return low + ((uint64_t)high << 32);
}

VECTORISED static uint64_t wide_block(const char *data, size_t words) {
    uint64_t sum = 0;
    for (size_t i = 0; i < words; i++) {
        uint64_t element;
        memcpy(&element, data + 8 * i, 8);
        sum += mix(element) * ((uint64_t)key_high[i] << 32 | key_low[i]);
    }
    return sum;
}

/* Takes at most one block. */
static uint64_t block_digest(const char *data, size_t bytes, int wide, uint64_t block) {
    uint64_t sum = wide ? wide_block(data, bytes / 8) : narrow_block(data, bytes / 4);
    if (bytes % 4) {
        size_t last = bytes / 4;
        uint32_t word = 0;
        memcpy(&word, data + 4 * last, bytes % 4);
        sum += word * ((uint64_t)key_high[last] << 32 | key_low[last]);
    }
    return sum * key(BLOCK + block);
}

static uint64_t dense_digest(const char *data, size_t bytes, int wide) {
    size_t span = BLOCK * (wide ? 8 : 4);
    uint64_t sum = 0;
    for (size_t at = 0; at < bytes; at += span)
        sum += block_digest(data + at, bytes - at < span ? bytes - at : span, wide, at / span);
    return sum;
}

#define GATHER(SIZE) \
    for (size_t i = 0; i < count; i++) memcpy(to + i * (SIZE), from + i * stride, (SIZE))

static void gather(char *to, const char *from, size_t count, size_t item, size_t stride) {
    if (stride == item) memcpy(to, from, count * item);
    else if (item == 4) GATHER(4);
    else if (item == 2) GATHER(2);
    else if (item == 8) GATHER(8);
    else GATHER(item);
}

/* Gathers a block at a time in row-major order, so no copy of the tensor is made. */
static uint64_t strided_digest(const char *data, size_t item, int dims, const size_t *shape,
                               const size_t *strides) {
    char buffer[BLOCK * 8];
    size_t index[MOST_DIMS] = {0}, span = BLOCK * (item == 8 ? 8 : 4), filled = 0;
    size_t row = shape[dims - 1], stride = strides[dims - 1];
    uint64_t sum = 0, block = 0;
    for (int dim = 0; dim >= 0;) {
        for (size_t done = 0; done < row;) {
            size_t room = (span - filled) / item, count = row - done < room ? row - done : room;
            gather(buffer + filled, data + done * stride, count, item, stride);
            done += count;
            filled += count * item;
            if (filled == span) {
                sum += block_digest(buffer, span, item == 8, block++);
                filled = 0;
            }
        }
        for (dim = dims - 2; dim >= 0; dim--) {
            data += strides[dim];
            if (++index[dim] < shape[dim]) break;
            data -= strides[dim] * shape[dim];
            index[dim] = 0;
        }
    }
    return sum + block_digest(buffer, filled, item == 8, block);
}

static PyObject *digest(PyObject *self, PyObject *args) {
    unsigned long long address;
    Py_ssize_t item;
    PyObject *shape_tuple, *strides_tuple;
    if (!PyArg_ParseTuple(args, "KnO!O!", &address, &item, &PyTuple_Type, &shape_tuple,
                          &PyTuple_Type, &strides_tuple))
        return NULL;
    Py_ssize_t dims = PyTuple_GET_SIZE(strides_tuple), rank = PyTuple_GET_SIZE(shape_tuple);
    if (item < 1 || item > 16 || BLOCK % item || (dims && (dims != rank || dims > MOST_DIMS))) {
        PyErr_SetString(PyExc_ValueError, "unsupported element size or strides");
        return NULL;
    }
    size_t shape[MOST_DIMS], strides[MOST_DIMS], bytes = item;
    for (Py_ssize_t dim = 0; dim < rank; dim++) {
        size_t size = PyLong_AsSize_t(PyTuple_GET_ITEM(shape_tuple, dim));
        bytes *= size;
        if (dims) {
            shape[dim] = size;
            strides[dim] = PyLong_AsSize_t(PyTuple_GET_ITEM(strides_tuple, dim)) * item;
        }
    }
    if (PyErr_Occurred()) return NULL;

    const char *data = (const char *)(uintptr_t)address;
    PyThreadState *thread = bytes >= WORTH_RELEASING_THE_GIL ? PyEval_SaveThread() : NULL;
    uint64_t sum = dims && bytes ? strided_digest(data, item, (int)dims, shape, strides)
                                 : dense_digest(data, bytes, item == 8);
    if (thread) PyEval_RestoreThread(thread);
    return PyLong_FromUnsignedLongLong(sum);
}

static PyMethodDef methods[] = {
    {"digest", digest, METH_VARARGS, "digest(address, item_size, shape, strides or ())"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    for (int j = 0; j < BLOCK; j++) {
        key_low[j] = (uint32_t)key(j);
        key_high[j] = (uint32_t)(key(j) >> 32);
    }
    return PyModule_Create(&module);
}
