/* What Python sees: a few entry points, and the addresses of the functions that a call may name. */
#include <Python.h>

#include "team.h"

/* entry.c */
PyObject *know_arrays(PyObject *self, PyObject *arguments);
PyObject *call_on_arrays(PyObject *self, PyObject *const *given, Py_ssize_t count);
int ask_python(void *function, size_t awaited_rank, double seconds_waited);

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
    return error == GAVE_UP ? NULL : PyLong_FromLong(error);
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
    return error == GAVE_UP ? NULL : PyLong_FromLong(error);
}

static PyObject *user_function_for(PyObject *self, PyObject *arguments) {
    size_t dtype, op;
    if (!PyArg_ParseTuple(arguments, "nn", &dtype, &op)) return NULL;
    if (dtype >= HALF_COUNT || op > AVG) return PyErr_Format(PyExc_ValueError, "no such function");
    return PyLong_FromVoidPtr(user_function(dtype, op));
}

static PyObject *kernel(PyObject *self, PyObject *arguments) {
    size_t dtype, op, best = best_instruction_set(), set = best;
    if (!PyArg_ParseTuple(arguments, "nn|n", &dtype, &op, &set)) return NULL;
    if (dtype >= DTYPE_COUNT || op > AVG || set > best)
        return PyErr_Format(PyExc_ValueError, "no such kernel");
    return PyLong_FromVoidPtr(kernel_for(set, dtype, op));
}

static PyObject *sizes_for(PyObject *self, PyObject *arguments) {
    size_t ranks;
    if (!PyArg_ParseTuple(arguments, "n", &ranks)) return NULL;
    return Py_BuildValue("nn", team_bytes(ranks), window_part_bytes(ranks));
}

static PyObject *late_ranks(PyObject *self, PyObject *address) {
    const Team *team = PyLong_AsVoidPtr(address);
    PyObject *late = team ? PyList_New(0) : NULL;
    for (size_t peer = 0; late && peer < team->size; peer++) {
        if (peer == team->rank || has_posted(team, peer)) continue;
        PyObject *number = PyLong_FromSize_t(peer);
        if (!number || PyList_Append(late, number)) Py_CLEAR(late);
        Py_XDECREF(number);
    }
    return late;
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, NULL},
    {"time_steps", time_steps, METH_VARARGS, NULL},
    {"user_function_for", user_function_for, METH_VARARGS, NULL},
    {"kernel", kernel, METH_VARARGS, NULL},
    {"sizes_for", sizes_for, METH_VARARGS, NULL},
    {"late_ranks", late_ranks, METH_O, NULL},
    {"know_arrays", know_arrays, METH_VARARGS, NULL},
    {"call_on_arrays", (PyCFunction)(void (*)(void))call_on_arrays, METH_FASTCALL, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

#define EXPORT(name) PyModule_AddIntConstant(module, #name, (long)name)

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    long BEST_INSTRUCTION_SET = best_instruction_set();
    if (module && (EXPORT(MAX_ARGUMENTS) || EXPORT(TRIAL_CALLS) || EXPORT(BEST_INSTRUCTION_SET) ||
                   EXPORT(copy_bytes) || EXPORT(combine_pair) || EXPORT(divide_values) ||
                   EXPORT(widen_values) || EXPORT(means_of_wide_sums) || EXPORT(find_large_value) ||
                   EXPORT(wait_for_request) || EXPORT(require_equal) || EXPORT(ask_python) ||
                   EXPORT(repeat_plan) || EXPORT(rotate_pointers) ||
                   EXPORT(fill_periodic) || EXPORT(spoil) || EXPORT(compare_periodic) ||
                   EXPORT(init_team) || EXPORT(shm_collective) || EXPORT(shm_allreduce_resident)))
        Py_CLEAR(module);
    return module;
}
