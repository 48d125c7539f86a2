/* nextok._native: the private extension behind the Python package. */
#include "module.h"

#include "convert.h"

static PyObject *py_backend_name(PyObject *Py_UNUSED(module), PyObject *args) {
    int index = 0;
    return PyArg_ParseTuple(args, "i", &index) ? Py_BuildValue("z", nextok_backend_name(index))
                                               : NULL;
}

static PyObject *py_shape(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object = NULL;
    const char *name = NULL;
    nextok_array array = {0};
    call_scope call;
    call_begin(&call);
    PyObject *shape = NULL;
    if (PyArg_ParseTuple(args, "Os", &object, &name) &&
        read_array(&call, object, name, AS_VALUES, &array)) {
        static const char *const formats[] = {"()", "(L)", "(LL)", "(LLL)"};
        shape = Py_BuildValue(formats[array.ndim], (long long)array.shape[0],
                              (long long)array.shape[1], (long long)array.shape[2]);
    }
    Py_XDECREF(call_end(&call));
    return shape;
}

static PyMethodDef module_functions[] = {FUNCTION(backend_name), FUNCTION(shape), {0}};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "nextok._native",
                                     .m_size = -1, .m_methods = module_functions};
    PyObject *module = watch_forks() ? PyModule_Create(&definition) : NULL;
    if (!module || PyModule_AddFunctions(module, sampler_functions) != 0 ||
        PyModule_AddFunctions(module, step_functions) != 0 ||
        PyModule_AddFunctions(module, explain_functions) != 0 ||
        PyModule_AddFunctions(module, ops_functions) != 0 ||
        PyModule_AddStringConstant(module, "VERSION", nextok_version()) != 0 ||
        PyModule_AddIntConstant(module, "MAX_TOP_LOGPROBS", NEXTOK_MAX_TOP_LOGPROBS) != 0 ||
        PyModule_AddIntConstant(module, "MAX_VOCAB", NEXTOK_MAX_VOCAB) != 0 ||
        PyModule_AddIntConstant(module, "MAX_HISTORY", NEXTOK_MAX_HISTORY) != 0 ||
        PyModule_AddIntConstant(module, "DEFAULT_COLLECTIVES",
                                nextok_default_shard().collectives) != 0 ||
        PyModule_AddIntConstant(module, "MAX_DRAFTS", NEXTOK_MAX_DRAFTS) != 0) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
