/* A sampler's shard, whose all-gather is a Python function. */
#include "convert.h"

/* Runs on the thread that called the library, which holds the sampler's lock but not the GIL. No
 * thread waits for the lock while it holds the GIL, so taking them in this order cannot deadlock.
 * An exception stays set, for check_error to find. */
static int all_gather(void *context, const void *send, void *receive, size_t bytes, void *stream) {
    shared_sampler *shared = context;
    const PyGILState_STATE state = PyGILState_Ensure();
    shared->gathering_thread = PyThreadState_Get();
    PyObject *result =
        PyObject_CallFunction(shared->all_gather, "KKKK", (unsigned long long)(uintptr_t)send,
                              (unsigned long long)(uintptr_t)receive, (unsigned long long)bytes,
                              (unsigned long long)(uintptr_t)stream);
    shared->gathering_thread = NULL;
    Py_XDECREF(result);
    PyGILState_Release(state);
    return result == NULL;
}

bool read_shard(PyObject *tuple, shared_sampler *shared, nextok_shard *shard) {
    PyObject *start = NULL;
    PyObject *stop = NULL;
    PyObject *collectives = NULL;
    PyObject *max_rows = NULL;
    PyObject *function = NULL;
    *shard = nextok_default_shard();
    if (!PyArg_ParseTuple(tuple, "OOiiOOO", &start, &stop, &shard->rank, &shard->ranks,
                          &collectives, &max_rows, &function)) {
        return false;
    }
    shared->all_gather = Py_NewRef(function);
    shard->all_gather = all_gather;
    shard->context = shared;
    return read_int64(start, "shard's start", &shard->start) &&
           read_int64(stop, "shard's stop", &shard->stop) &&
           read_int64(collectives, "collectives", &shard->collectives) &&
           (max_rows == Py_None || read_int64(max_rows, "max_rows", &shard->max_rows));
}
