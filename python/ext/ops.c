/* The dense operators. The array that a call writes is read first, so that it chooses the stream.
 */
#include "convert.h"
#include "module.h"

static bool read_config(call_scope *call, PyObject *backend, PyObject *threads,
                        nextok_config *config) {
    PyObject *fallback_token = call_hold(call, PyLong_FromLong(0)); /* nothing is drawn */
    *config = nextok_default_config();
    return fallback_token && read_execution(fallback_token, backend, threads, config);
}

static PyObject *py_apply_repetition_penalties(PyObject *Py_UNUSED(module), PyObject *args) {
    struct {
        PyObject *logits, *prompt_mask, *output_mask, *penalties, *backend, *threads;
    } given;
    nextok_array logits;
    nextok_array prompt_mask;
    nextok_array output_mask;
    nextok_array penalties;
    nextok_config config;
    call_scope call;
    call_begin(&call);
    if (PyArg_ParseTuple(args, "OOOOOO", &given.logits, &given.prompt_mask, &given.output_mask,
                         &given.penalties, &given.backend, &given.threads) &&
        read_array(&call, given.logits, "logits", AS_OUTPUT, &logits) &&
        read_array(&call, given.prompt_mask, "prompt_mask", AS_VALUES, &prompt_mask) &&
        read_array(&call, given.output_mask, "output_mask", AS_VALUES, &output_mask) &&
        read_array(&call, given.penalties, "repetition_penalties", AS_LOGITS, &penalties) &&
        read_config(&call, given.backend, given.threads, &config) && call_enter(&call)) {
        call_leave(&call, nextok_apply_repetition_penalties(&config, logits, prompt_mask,
                                                            output_mask, penalties, call.stream));
    }
    return call_end(&call);
}

static bool read_pool(call_scope *call, PyObject *tuple, nextok_penalty_pool *pool) {
    struct {
        PyObject *counts, *logit_bias, *frequency, *presence, *repetition;
    } given;
    *pool = nextok_default_penalty_pool();
    return PyArg_ParseTuple(tuple, "OOOOO", &given.counts, &given.logit_bias, &given.frequency,
                            &given.presence, &given.repetition) &&
           read_array(call, given.counts, "counts", AS_VALUES, &pool->counts) &&
           read_array(call, given.logit_bias, "logit_bias", AS_LOGITS, &pool->logit_bias) &&
           read_array(call, given.frequency, "freq_pen_pool", AS_LOGITS, &pool->frequency) &&
           read_array(call, given.presence, "pres_pen_pool", AS_LOGITS, &pool->presence) &&
           read_array(call, given.repetition, "rep_pen_pool", AS_LOGITS, &pool->repetition);
}

static PyObject *py_apply_penalties_logit_bias(PyObject *Py_UNUSED(module), PyObject *args) {
    struct {
        PyObject *logits, *indices, *pool, *rows_per_request, *backend, *threads;
    } given;
    nextok_array logits;
    nextok_array indices;
    nextok_penalty_pool pool;
    int64_t rows_per_request = 0;
    nextok_config config;
    call_scope call;
    call_begin(&call);
    if (PyArg_ParseTuple(args, "OOOOOO", &given.logits, &given.indices, &given.pool,
                         &given.rows_per_request, &given.backend, &given.threads) &&
        read_array(&call, given.logits, "logits", AS_OUTPUT, &logits) &&
        read_array(&call, given.indices, "req_pool_indices", AS_VALUES, &indices) &&
        read_pool(&call, given.pool, &pool) &&
        read_int64(given.rows_per_request, "num_tokens_per_req", &rows_per_request) &&
        read_config(&call, given.backend, given.threads, &config) && call_enter(&call)) {
        call_leave(&call, nextok_apply_penalties_logit_bias(&config, logits, indices, &pool,
                                                            rows_per_request, call.stream));
    }
    return call_end(&call);
}

static PyObject *py_accumulate_counts(PyObject *Py_UNUSED(module), PyObject *args) {
    struct {
        PyObject *counts, *indices, *tokens, *weights;
    } given;
    nextok_array counts;
    nextok_array indices;
    nextok_array tokens;
    nextok_array weights;
    call_scope call;
    call_begin(&call);
    if (PyArg_ParseTuple(args, "OOOO", &given.counts, &given.indices, &given.tokens,
                         &given.weights) &&
        read_array(&call, given.counts, "counts", AS_OUTPUT, &counts) &&
        read_array(&call, given.indices, "pool_idx", AS_VALUES, &indices) &&
        read_array(&call, given.tokens, "tokens", AS_VALUES, &tokens) &&
        read_array(&call, given.weights, "weights", AS_VALUES, &weights) && call_enter(&call)) {
        call_leave(&call,
                   nextok_accumulate_counts(NULL, counts, indices, tokens, weights, call.stream));
    }
    return call_end(&call);
}

static PyObject *py_apply_token_bitmask(PyObject *Py_UNUSED(module), PyObject *args) {
    struct {
        PyObject *logits, *mask, *vocab_size, *indices, *backend, *threads;
    } given;
    nextok_array logits;
    nextok_array mask;
    nextok_array indices;
    int64_t vocab_size = 0;
    nextok_config config;
    call_scope call;
    call_begin(&call);
    if (PyArg_ParseTuple(args, "OOOOOO", &given.logits, &given.mask, &given.vocab_size,
                         &given.indices, &given.backend, &given.threads) &&
        read_array(&call, given.logits, "logits", AS_OUTPUT, &logits) &&
        read_array(&call, given.mask, "mask", AS_MASK, &mask) &&
        (given.vocab_size == Py_None || read_int64(given.vocab_size, "vocab_size", &vocab_size)) &&
        read_array(&call, given.indices, "indices", AS_VALUES, &indices) &&
        read_config(&call, given.backend, given.threads, &config) && call_enter(&call)) {
        call_leave(&call, nextok_apply_token_bitmask(&config, logits, mask, vocab_size, indices,
                                                     call.stream));
    }
    return call_end(&call);
}

PyMethodDef ops_functions[] = {
    FUNCTION(apply_repetition_penalties),
    FUNCTION(apply_penalties_logit_bias),
    FUNCTION(accumulate_counts),
    FUNCTION(apply_token_bitmask),
    {0},
};
