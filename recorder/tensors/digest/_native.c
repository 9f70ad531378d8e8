/* The digest of tracetui/trace/digest.py, in one pass over a tensor's memory. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK 1024
#define MOST_DIMS 64
#define CACHE_LINE 64
#define MOST_TILE_BYTES (4 << 20)
#define LONG_RUN_BYTES (64 << 10)
#define RUNS 4
#define WORTH_RELEASING_THE_GIL (1 << 20)

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#include <immintrin.h>
#define HAS_X86_LOOPS
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

static _Alignas(CACHE_LINE) uint32_t key_low[BLOCK], key_high[BLOCK];

static inline uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static inline uint64_t key(uint64_t j) { return mix((j + 1) * 0x9E3779B97F4A7C15u) | 1; }

/* Split keys keep every product 32 bits wide, which vector units multiply natively. */
VECTORISED static uint64_t narrow_words(const char *data, size_t first, size_t words) {
    uint64_t low = 0;
    uint32_t high = 0;
    for (size_t i = first; i < words; i++) {
        uint32_t word;
        memcpy(&word, data + 4 * i, 4);
        low += (uint64_t)word * key_low[i];
        high += word * key_high[i];
    }
    return low + ((uint64_t)high << 32);
}

#ifdef HAS_X86_LOOPS
/* The same sum with no shuffles. It also fetches ahead, which the CPU does not across pages. */
#define NARROW_LOOP(BITS, TARGET) \
    __attribute__((target(TARGET))) \
    static uint64_t narrow_##BITS(const char *data, size_t words) { \
        typedef __m##BITS##i Vector; \
        Vector low = {0}, high = {0}; \
        for (size_t i = 0; i < words; i += BITS / 32) { \
            __builtin_prefetch((const char *)((uintptr_t)data + 4 * i + 2048)); \
            Vector word = _mm##BITS##_loadu_si##BITS((const Vector *)(data + 4 * i)); \
            Vector keys = _mm##BITS##_loadu_si##BITS((const Vector *)(key_low + i)); \
            Vector upper_keys = _mm##BITS##_loadu_si##BITS((const Vector *)(key_high + i)); \
            Vector odd = _mm##BITS##_mul_epu32(_mm##BITS##_srli_epi64(word, 32), \
                                               _mm##BITS##_srli_epi64(keys, 32)); \
            low = _mm##BITS##_add_epi64(low, _mm##BITS##_mul_epu32(word, keys)); \
            low = _mm##BITS##_add_epi64(low, odd); \
            high = _mm##BITS##_add_epi32(high, _mm##BITS##_mullo_epi32(word, upper_keys)); \
        } \
        uint64_t sum = 0; \
        for (int lane = 0; lane < BITS / 64; lane++) { \
            uint64_t pair = high[lane]; \
            sum += low[lane] + ((pair + (pair >> 32)) << 32); \
        } \
        return sum; \
    }

NARROW_LOOP(256, "avx2")
NARROW_LOOP(512, "avx512f")

/* Several runs of `blocks` blocks each, side by side: one run alone leaves the memory bus idle. */
__attribute__((target("avx2")))
static uint64_t narrow_runs(const char *data, size_t blocks) {
    uint64_t sum = 0;
    for (size_t block = 0; block < blocks; block++, data += 4 * BLOCK) {
        __m256i low[RUNS] = {0}, high[RUNS] = {0};
        for (size_t i = 0; i < BLOCK; i += 8) {
            __m256i keys = _mm256_loadu_si256((const __m256i *)(key_low + i));
            __m256i odd_keys = _mm256_srli_epi64(keys, 32);
            __m256i upper_keys = _mm256_loadu_si256((const __m256i *)(key_high + i));
            for (int run = 0; run < RUNS; run++) {
                const char *at = data + 4 * (run * blocks * BLOCK + i);
                __builtin_prefetch((const char *)((uintptr_t)at + 1024));
                __m256i word = _mm256_loadu_si256((const __m256i *)at);
                __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(word, 32), odd_keys);
                low[run] = _mm256_add_epi64(low[run], _mm256_add_epi64(_mm256_mul_epu32(word, keys), odd));
                high[run] = _mm256_add_epi32(high[run], _mm256_mullo_epi32(word, upper_keys));
            }
        }
        for (int run = 0; run < RUNS; run++)
            for (int lane = 0; lane < 4; lane++) {
                uint64_t pair = high[run][lane];
                sum += (low[run][lane] + ((pair + (pair >> 32)) << 32)) * key(BLOCK + run * blocks + block);
            }
    }
    return sum;
}
#endif

/* AVX-512 lowers some CPUs' clock for a while, which pays only over a long, unbroken run. */
static uint64_t narrow_block(const char *data, size_t words, int is_long_run) {
#ifdef HAS_X86_LOOPS
    if (is_long_run && words == BLOCK && __builtin_cpu_supports("avx512f"))
        return narrow_512(data, words);
    if (__builtin_cpu_supports("avx2"))
        return narrow_256(data, words & ~7) + narrow_words(data, words & ~7, words);
#endif
    return narrow_words(data, 0, words);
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
static uint64_t block_digest(const char *data, size_t bytes, int wide, uint64_t block,
                             int is_long_run) {
    uint64_t sum = wide ? wide_block(data, bytes / 8) : narrow_block(data, bytes / 4, is_long_run);
    if (bytes % 4) {
        size_t last = bytes / 4;
        uint32_t word = 0;
        memcpy(&word, data + 4 * last, bytes % 4);
        sum += word * ((uint64_t)key_high[last] << 32 | key_low[last]);
    }
    return sum * key(BLOCK + block);
}

static uint64_t dense_digest(const char *data, size_t bytes, int wide) {
    size_t span = BLOCK * (wide ? 8 : 4), at = 0;
    uint64_t sum = 0;
#ifdef HAS_X86_LOOPS
    if (!wide && bytes >= LONG_RUN_BYTES && __builtin_cpu_supports("avx2") &&
        !__builtin_cpu_supports("avx512f")) {
        sum = narrow_runs(data, bytes / span / RUNS);
        at = bytes / span / RUNS * RUNS * span;
    }
#endif
    for (; at < bytes; at += span)
        sum += block_digest(data + at, bytes - at < span ? bytes - at : span, wide, at / span,
                            bytes >= LONG_RUN_BYTES);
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

/* Elements in row-major order, digested as each block fills, so no copy of the tensor is made. */
typedef struct {
    char buffer[BLOCK * 8];
    size_t item, filled;
    uint64_t sum, block;
} Stream;

static void feed(Stream *to, const char *data, size_t count, size_t stride) {
    size_t item = to->item, span = BLOCK * (item == 8 ? 8 : 4);
    while (count) {
        size_t room = (span - to->filled) / item, some = count < room ? count : room;
        gather(to->buffer + to->filled, data, some, item, stride);
        data += some * stride;
        count -= some;
        to->filled += some * item;
        if (to->filled == span) {
            to->sum += block_digest(to->buffer, span, item == 8, to->block++, 0);
            to->filled = 0;
        }
    }
}

#define TURN(SIZE) \
    for (size_t c = 0; c < columns; c++) { \
        __builtin_prefetch((const char *)((uintptr_t)data + (c + 8) * stride)); \
        for (size_t r = 0; r < rows; r++) \
            memcpy(tile + r * pitch + c * (SIZE), data + c * stride + r * (SIZE), (SIZE)); \
    }

/* A transposed matrix, a cache line of rows at a time: row by row, each line is fetched anew. */
static void feed_transposed(Stream *to, const char *data, size_t height, size_t columns,
                            size_t stride, char *tile, size_t pitch) {
    size_t item = to->item, most = CACHE_LINE / item;
    for (size_t done = 0; done < height; done += most, data += CACHE_LINE) {
        size_t rows = height - done < most ? height - done : most;
        if (item == 4) TURN(4)
        else if (item == 2) TURN(2)
        else TURN(item)
        for (size_t r = 0; r < rows; r++) feed(to, tile + r * pitch, columns, item);
    }
}

static uint64_t strided_digest(const char *data, size_t item, int dims, const size_t *shape,
                               const size_t *strides) {
    Stream stream;
    stream.item = item;
    stream.filled = stream.sum = stream.block = 0;
    size_t index[MOST_DIMS] = {0}, row = shape[dims - 1], stride = strides[dims - 1];
    /* An odd number of lines, so that the tile's rows do not share a set of the cache. */
    size_t pitch = ((row * item / CACHE_LINE + 1) | 1) * CACHE_LINE;
    int is_transposed = dims > 1 && strides[dims - 2] == item && stride >= CACHE_LINE;
    size_t tile_bytes = CACHE_LINE / item * pitch;
    char *tile = is_transposed && tile_bytes <= MOST_TILE_BYTES ? malloc(tile_bytes) : NULL;
    for (int dim = 0; dim >= 0;) {
        if (tile) feed_transposed(&stream, data, shape[dims - 2], row, stride, tile, pitch);
        else feed(&stream, data, row, stride);
        for (dim = dims - (tile ? 3 : 2); dim >= 0; dim--) {
            data += strides[dim];
            if (++index[dim] < shape[dim]) break;
            data -= strides[dim] * shape[dim];
            index[dim] = 0;
        }
    }
    free(tile);
    return stream.sum + block_digest(stream.buffer, stream.filled, item == 8, stream.block, 0);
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
