/* Sampler.explain's call. */
#include "convert.h"
#include "module.h"

/* A borrowed list. */
static PyObject *name_list(call_scope *call, const char *const *names) {
    PyObject *list = call_hold(call, PyList_New(0));
    for (; list && *names; names++) {
        PyObject *name = call_hold(call, PyUnicode_FromString(*names));
        list = name && PyList_Append(list, name) == 0 ? list : NULL;
    }
    return list;
}

static PyObject *candidate_tuple(call_scope *call, const nextok_candidate *candidate) {
    PyObject *bans = name_list(call, candidate->bans);
    PyObject *edits = bans ? name_list(call, candidate->edits) : NULL;
    return edits ? call_hold(call, Py_BuildValue("iffOOzf", candidate->token, candidate->raw,
                                                 candidate->edited, bans, edits, candidate->cut,
                                                 candidate->probability))
                 : NULL;
}

static PyObject *explanation_tuple(call_scope *call, const nextok_explanation *explanation) {
    PyObject *list = call_hold(call, PyList_New(0));
    for (int64_t i = 0; list && i < explanation->candidate_count; i++) {
        PyObject *candidate = candidate_tuple(call, &explanation->candidates[i]);
        list = candidate && PyList_Append(list, candidate) == 0 ? list : NULL;
    }
    return list ? Py_BuildValue("iidLO", explanation->token, explanation->status,
                                explanation->temperature, (long long)explanation->kept_count, list)
                : NULL;
}

static PyObject *py_explain(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *handle = NULL;
    PyObject *given_logits = NULL;
    PyObject *given_slot = NULL;
    PyObject *given_mask = NULL;
    PyObject *position = NULL;
    PyObject *n = NULL;
    PyObject *tuple = NULL;
    int64_t slot = 0;
    nextok_array logits;
    nextok_array mask;
    nextok_explanation explanation = nextok_default_explanation();
    call_scope call;
    call_begin(&call);
    explanation.candidates =
        call_allocate(&call, 2 * NEXTOK_MAX_TOP_LOGPROBS + 1, sizeof *explanation.candidates);
    if (explanation.candidates &&
        PyArg_UnpackTuple(args, "explain", 6, 6, &handle, &given_logits, &given_slot, &given_mask,
                          &position, &n) &&
        read_sampler(&call, handle) &&
        read_array(&call, given_logits, "logits", AS_LOGITS, &logits) &&
        read_int64(given_slot, "slot", &slot) &&
        read_array(&call, given_mask, "mask", AS_MASK, &mask) &&
        (position == Py_None || read_int64(position, "position", &explanation.position)) &&
        read_int64(n, "n", &explanation.n) && call_enter(&call) &&
        call_leave(&call, nextok_sampler_explain(call.shared->sampler, slot, logits, mask,
                                                 &explanation, call.stream))) {
        tuple = explanation_tuple(&call, &explanation);
    }
    Py_XDECREF(call_end(&call));
    return tuple;
}

PyMethodDef explain_functions[] = {FUNCTION(explain), {0}};
