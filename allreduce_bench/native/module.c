/* What Python sees: a few entry points, and the addresses of the functions that a call may name. */
#include <Python.h>

#include "native.h"

typedef unsigned long long Address;

static int to_plan(PyObject *pair, void *plan) {
    Address calls;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(pair, "Kn", &calls, &count)) return 0;
    *(Plan *)plan = (Plan){(const Call *)calls, count};
    return 1;
}

static PyObject *run(PyObject *self, PyObject *arguments) {
    Plan plan;
    int error;
    if (!PyArg_ParseTuple(arguments, "O&", to_plan, &plan)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = run_plan(plan);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(error);
}

static PyObject *time_steps(PyObject *self, PyObject *arguments) {
    Plan before, timed, after;
    Address seconds;
    Py_ssize_t repeats, steps;
    int error;
    if (!PyArg_ParseTuple(arguments, "O&O&O&nnK", to_plan, &before, to_plan, &timed, to_plan, &after,
                          &repeats, &steps, &seconds))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = time_plan(before, timed, after, repeats, steps, (double *)seconds);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(error);
}

static PyObject *user_functions(PyObject *self, PyObject *arguments) {
    const char *dtype;
    if (!PyArg_ParseTuple(arguments, "s", &dtype)) return NULL;
    for (size_t half = 0; half < HALF_COUNT; half++)
        if (strcmp(portable_kernels[half].dtype, dtype) == 0)
            return Py_BuildValue(
                "{sKsKsKsKsK}", "sum", (Address)user_function(half, SUM), "avg",
                (Address)user_function(half, SUM), "prod", (Address)user_function(half, PROD), "min",
                (Address)user_function(half, MIN), "max", (Address)user_function(half, MAX));
    return PyErr_Format(PyExc_KeyError, "%s", dtype);
}

static PyObject *window_bytes(PyObject *self, PyObject *arguments) {
    Py_ssize_t ranks, piece_bytes;
    if (!PyArg_ParseTuple(arguments, "nn", &ranks, &piece_bytes)) return NULL;
    return PyLong_FromSize_t(shm_window_bytes(ranks, piece_bytes));
}

static PyObject *kernels(PyObject *self, PyObject *arguments) {
    const char *dtype;
    int portable = 0;
    if (!PyArg_ParseTuple(arguments, "s|p", &dtype, &portable)) return NULL;
    const Kernels *table = portable ? portable_kernels : best_kernels();
    for (const Kernels *entry = table; entry < table + DTYPE_COUNT; entry++)
        if (strcmp(entry->dtype, dtype) == 0)
            return Py_BuildValue(
                "{sKsKsKsKsKsK}", "sum", (Address)entry->combine[SUM], "avg",
                (Address)entry->combine[SUM], "prod", (Address)entry->combine[PROD], "min",
                (Address)entry->combine[MIN], "max", (Address)entry->combine[MAX], "divide",
                (Address)entry->divide);
    return PyErr_Format(PyExc_KeyError, "%s", dtype);
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, NULL},
    {"time_steps", time_steps, METH_VARARGS, NULL},
    {"window_bytes", window_bytes, METH_VARARGS, NULL},
    {"user_functions", user_functions, METH_VARARGS, NULL},
    {"kernels", kernels, METH_VARARGS, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

#define EXPORT(name) PyModule_AddIntConstant(module, #name, (long)name)

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (EXPORT(MAX_ARGUMENTS) || EXPORT(copy_bytes) || EXPORT(wait_asleep) ||
                   EXPORT(repeat_plan) || EXPORT(rotate_pointers) ||
                   EXPORT(fill_periodic) || EXPORT(spoil) || EXPORT(compare_periodic) ||
                   EXPORT(shm_allreduce) || EXPORT(shm_allreduce_resident) || EXPORT(shm_broadcast)))
        Py_CLEAR(module);
    return module;
}
