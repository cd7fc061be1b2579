/* The Python module: its functions, its codes, and the addresses of the functions that a plan may call. */
#include <Python.h>

#include "dtypes.h"
#include "shm_group.h"

/* An abort has already set a Python exception, in one of the next two functions. */
static PyObject *error_code_or_raise(int error) { return error == ABORTED ? NULL : PyLong_FromLong(error); }

/* Serves as a WaitPolicy's `should_abort`. The context is a Python function, which raises to abort. */
static int check_in_python(void *function, size_t awaited_rank, double seconds_waited) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = NULL;
    if (!PyErr_CheckSignals()) result = PyObject_CallFunction(function, "nd", awaited_rank, seconds_waited);
    Py_XDECREF(result);
    PyGILState_Release(state);
    return !result;
}

/* Returns whether a signal's handler has raised, as Ctrl-C's does. With no signal, no Python runs. */
static int was_interrupted(void) {
    PyGILState_STATE state = PyGILState_Ensure();
    int has_raised = PyErr_CheckSignals();
    PyGILState_Release(state);
    return has_raised;
}

static PyObject *run(PyObject *self, PyObject *arguments) {
    unsigned long long calls;
    size_t count;
    int error;
    if (!PyArg_ParseTuple(arguments, "Kn", &calls, &count)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = run_plan((const PlanCall *)calls, count);
    Py_END_ALLOW_THREADS
    return error_code_or_raise(error);
}

static PyObject *user_function_for(PyObject *self, PyObject *arguments) {
    size_t dtype, op;
    if (!PyArg_ParseTuple(arguments, "nn", &dtype, &op)) return NULL;
    if (dtype > DTYPE_bfloat16 || op > AVG) return PyErr_Format(PyExc_ValueError, "no such function");
    return PyLong_FromVoidPtr(user_function(dtype, op));
}

static PyObject *kernel(PyObject *self, PyObject *arguments) {
    size_t dtype, op, best = best_instruction_set(), set = best;
    if (!PyArg_ParseTuple(arguments, "nn|n", &dtype, &op, &set)) return NULL;
    if (dtype >= DTYPE_COUNT || op > AVG || set > best)
        return PyErr_Format(PyExc_ValueError, "no such kernel");
    return PyLong_FromVoidPtr(kernel_for(set, dtype, op));
}

static PyObject *shm_sizes(PyObject *self, PyObject *arguments) {
    size_t ranks;
    if (!PyArg_ParseTuple(arguments, "n", &ranks)) return NULL;
    return Py_BuildValue("nn", shm_group_bytes(ranks), window_part_bytes(ranks));
}

/* The first fields of an array in every numpy since 1.7. The buffer protocol is slower, and lacks bfloat16. */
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

/* Stores numpy's array type, and the dicts in which `call_on_arrays` looks up dtypes and ops. */
static PyObject *set_lookup_tables(PyObject *self, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OO!O!", &ndarray, &PyDict_Type, &known_dtypes, &PyDict_Type, &op_codes))
        return NULL;
    Py_INCREF(ndarray), Py_INCREF(known_dtypes), Py_INCREF(op_codes);
    Py_RETURN_NONE;
}

/* Returns NULL unless the object is exactly an ndarray, and has all of these flags. */
static const Array *as_array(PyObject *object, int flags) {
    const Array *array = (const Array *)object;
    return (PyObject *)Py_TYPE(object) == ndarray && (array->flags & flags) == flags ? array : NULL;
}

static size_t element_count(const Array *array) {
    size_t count = 1;
    for (int axis = 0; axis < array->dimension_count; axis++) count *= array->shape[axis];
    return count;
}

/* Runs a collective straight on numpy arrays. It takes (group, collective, source, result, op, root).
 * For any unusual argument it does nothing and returns None, and comm/arguments.py then checks them. */
static PyObject *call_on_arrays(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    if (count != 6) return PyErr_Format(PyExc_TypeError, "expected 6 arguments");
    ShmGroup *group = PyLong_AsVoidPtr(given[0]);
    size_t collective = PyLong_AsSize_t(given[1]), root = PyLong_AsSize_t(given[5]);
    if (PyErr_Occurred()) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    int only_sends = collective == (root == group->rank ? BROADCAST : REDUCE);
    const Array *source = as_array(given[2], READABLE);
    const Array *result = as_array(given[3], only_sends ? READABLE : WRITABLE);
    if (!source || !result || source->dtype != result->dtype || root >= group->size) Py_RETURN_NONE;
    PyObject *known = PyDict_GetItem(known_dtypes, source->dtype);
    PyObject *op_code = PyDict_GetItem(op_codes, given[4]);
    if (!known || !op_code) Py_RETURN_NONE;
    size_t dtype = PyLong_AsSize_t(PyTuple_GetItem(known, 0));
    size_t itemsize = PyLong_AsSize_t(PyTuple_GetItem(known, 1));
    size_t op = PyLong_AsSize_t(op_code), in_count = element_count(source), out_count = element_count(result);
    size_t in_chunks = collective == REDUCE_SCATTER ? group->size : 1;
    size_t out_chunks = collective == ALLGATHER ? group->size : 1;
    if (in_count * out_chunks != out_count * in_chunks || (collective == ALLTOALL && in_count % group->size) ||
        (is_reduction(collective) && dtype >= DTYPE_COUNT))
        Py_RETURN_NONE;
    char *in = source->data, *out = result->data;
    size_t in_bytes = in_count * itemsize, out_bytes = out_count * itemsize;
    int is_in_place = in_chunks > 1    ? out == in + group->rank * out_bytes
                      : out_chunks > 1 ? in == out + group->rank * in_bytes
                                       : in == out;
    if (!is_in_place && in < out + out_bytes && out < in + in_bytes) Py_RETURN_NONE;
    size_t code = collective | dtype << DTYPE_SHIFT | op << OP_SHIFT | root << ROOT_SHIFT;
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = shm_collective(group, code, in, out, in_bytes * out_chunks, op == AVG ? group->size : 1, 0);
    Py_END_ALLOW_THREADS
    return error_code_or_raise(error);
}

#define METHOD(name) {#name, name, METH_VARARGS}
static PyMethodDef methods[] = {
    METHOD(run), METHOD(user_function_for), METHOD(kernel), METHOD(shm_sizes),
    METHOD(set_lookup_tables), {"call_on_arrays", (PyCFunction)(void (*)(void))call_on_arrays, METH_FASTCALL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

#define EXPORT(name) PyModule_AddIntConstant(module, #name, (long)name)
#define AS_TEXT(...) #__VA_ARGS__
#define EXPORT_NAMES(list) PyModule_AddStringConstant(module, #list, AS_TEXT(list))
#define DTYPE_NAME(dtype, ...) dtype,
#define DTYPES EACH_DTYPE(DTYPE_NAME)

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    long BEST_INSTRUCTION_SET = best_instruction_set();
    if (module && (EXPORT_NAMES(COLLECTIVES) || EXPORT_NAMES(DTYPES) || EXPORT_NAMES(OPS) ||
                   EXPORT(DTYPE_SHIFT) || EXPORT(OP_SHIFT) || EXPORT(ROOT_SHIFT) ||
                   EXPORT(DISAGREED) || EXPORT(MAY_OVERFLOW) || EXPORT(FAILURE_BYTES) ||
                   EXPORT(MAX_ARGUMENTS) || EXPORT(TRIAL_CALLS) || EXPORT(BEST_INSTRUCTION_SET) ||
                   EXPORT(copy_bytes) || EXPORT(combine_pair) || EXPORT(divide_values) ||
                   EXPORT(widen_values) || EXPORT(means_of_wide_sums) || EXPORT(find_large_value) ||
                   EXPORT(wait_for_request) || EXPORT(require_equal) || EXPORT(check_in_python) ||
                   EXPORT(repeat_plan) || EXPORT(time_plan) || EXPORT(rotate_pointers) ||
                   EXPORT(fill_periodic) || EXPORT(poison_elements) || EXPORT(compare_periodic) ||
                   EXPORT(DRIVER_ERROR) || EXPORT(wait_for_stream) || EXPORT(launch_graph) ||
                   EXPORT(was_interrupted) || EXPORT(run_compute) || EXPORT(COUNTS_DIFFER) || EXPORT(shm_alltoallv) ||
                   EXPORT(init_shm_group) || EXPORT(shm_collective) || EXPORT(find_late_ranks) ||
                   EXPORT(add_shared_memory) || EXPORT(remove_shared_memory) || EXPORT(MAX_FAN_IN)))
        Py_CLEAR(module);
    return module;
}
