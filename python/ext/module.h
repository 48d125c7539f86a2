/* The module's functions, a table for each file. nextok/_native.pyi has their signatures. */
#ifndef NEXTOK_PYTHON_MODULE_H
#define NEXTOK_PYTHON_MODULE_H

#include <Python.h>

extern PyMethodDef explain_functions[];
extern PyMethodDef ops_functions[];
extern PyMethodDef sampler_functions[];
extern PyMethodDef step_functions[];

/* An entry for `PyObject *py_<name>(PyObject *module, PyObject *args)`. */
#define FUNCTION(name)                                                                             \
    { #name, py_##name, METH_VARARGS, NULL }

#endif
