/* A collective on numpy arrays, with no Python between the caller and the window. */
#include <Python.h>

#include "team.h"

/* How every numpy since 1.7 begins an array. The buffer protocol is slower, and lacks bfloat16. */
typedef struct {
    PyObject_HEAD
    char *data;
    int dimension_count;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;
enum { READABLE = 0x001 | 0x100, WRITABLE = READABLE | 0x400 }; /* C-contiguous, aligned, writeable */

static PyObject *ndarray, *known_dtypes, *op_codes;

PyObject *know_arrays(PyObject *self, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OO!O!", &ndarray, &PyDict_Type, &known_dtypes, &PyDict_Type, &op_codes))
        return NULL;
    Py_INCREF(ndarray), Py_INCREF(known_dtypes), Py_INCREF(op_codes);
    Py_RETURN_NONE;
}

static const Array *array_with(PyObject *object, int flags) {
    const Array *array = (const Array *)object;
    return (PyObject *)Py_TYPE(object) == ndarray && (array->flags & flags) == flags ? array : NULL;
}

static size_t count_of(const Array *array) {
    size_t count = 1;
    for (int axis = 0; axis < array->dimension_count; axis++) count *= array->shape[axis];
    return count;
}

/* Takes (team, collective, source, result, op, root). For all but the plainest arguments it does
 * nothing and returns None, and comm/arguments.py looks into them. */
PyObject *call_on_arrays(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    if (count != 6) return PyErr_Format(PyExc_TypeError, "expected 6 arguments");
    Team *team = PyLong_AsVoidPtr(given[0]);
    size_t collective = PyLong_AsSize_t(given[1]), root = PyLong_AsSize_t(given[5]);
    if (PyErr_Occurred()) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    int only_sends = collective == (root == team->rank ? BROADCAST : REDUCE);
    const Array *source = array_with(given[2], READABLE);
    const Array *result = array_with(given[3], only_sends ? READABLE : WRITABLE);
    if (!source || !result || source->dtype != result->dtype || root >= team->size) Py_RETURN_NONE;
    PyObject *known = PyDict_GetItem(known_dtypes, source->dtype);
    PyObject *op_code = PyDict_GetItem(op_codes, given[4]);
    if (!known || !op_code) Py_RETURN_NONE;
    size_t dtype = PyLong_AsSize_t(PyTuple_GetItem(known, 0));
    size_t itemsize = PyLong_AsSize_t(PyTuple_GetItem(known, 1));
    size_t op = PyLong_AsSize_t(op_code), in_count = count_of(source), out_count = count_of(result);
    size_t in_chunks = collective == REDUCE_SCATTER ? team->size : 1;
    size_t out_chunks = collective == ALLGATHER ? team->size : 1;
    if (in_count * out_chunks != out_count * in_chunks || (collective == ALLTOALL && in_count % team->size) ||
        (reduces(collective) && dtype >= DTYPE_COUNT))
        Py_RETURN_NONE;
    char *in = source->data, *out = result->data;
    size_t in_bytes = in_count * itemsize, out_bytes = out_count * itemsize;
    int is_in_place = in_chunks > 1    ? out == in + team->rank * out_bytes
                      : out_chunks > 1 ? in == out + team->rank * in_bytes
                                       : in == out;
    if (!is_in_place && in < out + out_bytes && out < in + in_bytes) Py_RETURN_NONE;
    size_t what = collective | dtype << DTYPE_SHIFT | op << OP_SHIFT | root << ROOT_SHIFT;
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = shm_collective(team, what, in, out, in_bytes * out_chunks, op == AVG ? team->size : 1);
    Py_END_ALLOW_THREADS
    return error == GAVE_UP ? NULL : PyLong_FromLong(error);
}

/* A Patience's `should_give_up`, for a context that is a Python function which raises to give up. */
int ask_python(void *function, size_t awaited_rank, double seconds_waited) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *answer = NULL;
    if (!PyErr_CheckSignals()) answer = PyObject_CallFunction(function, "nd", awaited_rank, seconds_waited);
    Py_XDECREF(answer);
    PyGILState_Release(state);
    return !answer;
}
