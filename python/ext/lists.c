/* Plain numbers and nested sequences, copied into host arrays. */
#include "convert.h"

/* Elements are gathered at full width, since the last one may change the type of all. */
typedef union cell {
    int64_t integer;
    uint64_t seed;
    double real;
} cell;

typedef struct gathering {
    call_scope *call;
    const char *name;
    array_role role;
    nextok_array *array;
    cell *cells;
    size_t count;
    bool has_bool; /* then every cell is one */
    bool has_real; /* from then on, every cell is a real */
} gathering;

/* A borrowed int, float, str or tuple. Tuples are snapshots that no other code can shorten. */
static PyObject *simplify(const gathering *state, PyObject *object) {
    if (PyLong_CheckExact(object) || PyFloat_Check(object) || PyLong_Check(object) ||
        PyUnicode_Check(object) || PyTuple_Check(object)) {
        return object;
    }
    if (!PyList_Check(object) && PyObject_HasAttrString(object, "tolist")) {
        object = call_hold(state->call, PyObject_CallMethod(object, "tolist", NULL));
    }
    if (object && PySequence_Check(object) && !PyUnicode_Check(object) && !PyBytes_Check(object)) {
        return call_hold(state->call, PySequence_Tuple(object));
    }
    return object;
}

/* The shape that the first elements suggest; `gather` holds the others to it. */
static bool measure(const gathering *state, PyObject *object, size_t *count) {
    nextok_array *array = state->array;
    *count = 1;
    while (object && PyTuple_Check(object)) {
        if (array->ndim == (int64_t)COUNT_OF(array->shape)) {
            return REFUSE(PyExc_ValueError, "%s is nested too deeply; it may have 3 axes at most",
                          state->name);
        }
        const Py_ssize_t length = PyTuple_Size(object);
        array->shape[array->ndim++] = length;
        if (__builtin_mul_overflow(*count, (size_t)length, count)) {
            return PyErr_NoMemory();
        }
        if (length == 0) {
            break;
        }
        object = simplify(state, PyTuple_GetItem(object, 0));
    }
    return object != NULL;
}

static void widen_to_reals(gathering *state) {
    for (size_t i = 0; i < state->count; i++) {
        const double real = (double)state->cells[i].integer;
        state->cells[i].real = real;
    }
    state->has_real = true;
}

static bool gather_value(gathering *state, PyObject *object, cell *target) {
    const bool is_bool = PyBool_Check(object);
    if (state->count == 0) {
        state->has_bool = is_bool && state->role == AS_VALUES;
    }
    if (is_bool != state->has_bool) {
        return REFUSE(PyExc_TypeError, "%s has a bool among or in place of numbers", state->name);
    }
    if (is_bool) {
        target->integer = object == Py_True;
        return true;
    }
    const bool is_integer = PyLong_CheckExact(object) || PyIndex_Check(object);
    if (is_integer && !state->has_real) {
        return read_int64(object, state->name, &target->integer);
    }
    if (!state->has_real) {
        widen_to_reals(state);
    }
    target->real = PyFloat_AsDouble(object);
    if (target->real == -1.0 && PyErr_Occurred()) {
        PyErr_Clear();
        return REFUSE(PyExc_TypeError,
                      "%s has %.80R; it must be a number, a list of numbers or an array",
                      state->name, object);
    }
    return true;
}

static bool gather_mask_word(const gathering *state, PyObject *object, cell *target) {
    if (PyBool_Check(object)) {
        return REFUSE(PyExc_TypeError,
                      "%s has bools; it must have 32-bit words, with a bit a token", state->name);
    }
    int64_t word = 0;
    if (!read_int64(object, state->name, &word)) {
        return false;
    }
    target->integer = word;
    return (word >= INT32_MIN && word <= UINT32_MAX) ||
           REFUSE(PyExc_ValueError, "%s has %R; a word must fit in 32 bits", state->name, object);
}

static bool gather_element(gathering *state, PyObject *object) {
    cell *target = &state->cells[state->count];
    bool done = false;
    if (state->role == AS_MASK) {
        done = gather_mask_word(state, object, target);
    } else if (state->role == AS_CONVENTIONS) {
        int32_t convention = 0;
        done = read_choice(object, state->name, &conventions, &convention);
        target->integer = convention;
    } else if (state->role == AS_SEEDS) {
        done = read_seed(object, state->name, &target->seed);
    } else {
        done = gather_value(state, object, target);
    }
    state->count++;
    return done;
}

static bool gather(gathering *state, PyObject *object, int64_t axis) {
    const bool at_element = axis == state->array->ndim;
    if (at_element && (PyLong_CheckExact(object) || !PyTuple_Check(object))) {
        return gather_element(state, object);
    }
    if (at_element || !PyTuple_Check(object) || PyTuple_Size(object) != state->array->shape[axis]) {
        return REFUSE(PyExc_ValueError,
                      "%s has rows of unequal length; they must be equal (pad token ids with -1)",
                      state->name);
    }
    for (Py_ssize_t i = 0; i < state->array->shape[axis]; i++) {
        PyObject *item = simplify(state, PyTuple_GetItem(object, i));
        if (!item || !gather(state, item, axis + 1)) {
            return false;
        }
    }
    return true;
}

static nextok_dtype gathered_dtype(const gathering *state) {
    if (state->role == AS_LOGITS) {
        return NEXTOK_F32;
    }
    if (state->role == AS_MASK) {
        return NEXTOK_U32;
    }
    if (state->has_real) {
        return NEXTOK_F64;
    }
    if (state->has_bool) {
        return NEXTOK_BOOL;
    }
    return state->role == AS_SEEDS ? NEXTOK_U64 : NEXTOK_I64;
}

/* Packs the cells in place. An element never lands on a cell that is still to be read. */
static void narrow(const gathering *state, nextok_dtype dtype) {
    unsigned char *bytes = (unsigned char *)state->cells;
    if (dtype == NEXTOK_F32) {
        for (size_t i = 0; i < state->count; i++) {
            const float value = (float)state->cells[i].real;
            memcpy(bytes + i * sizeof value, &value, sizeof value);
        }
    } else if (dtype == NEXTOK_U32) {
        for (size_t i = 0; i < state->count; i++) {
            const uint32_t word = (uint32_t)state->cells[i].integer;
            memcpy(bytes + i * sizeof word, &word, sizeof word);
        }
    } else if (dtype == NEXTOK_BOOL) {
        for (size_t i = 0; i < state->count; i++) {
            bytes[i] = (unsigned char)state->cells[i].integer;
        }
    }
}

static cell *allocate_cells(call_scope *call, size_t count) {
    if (count > 1) {
        return call_allocate(call, count, sizeof(cell));
    }
    resource *held = call_add_resource(call);
    return held ? (cell *)&held->scalar : NULL;
}

bool read_plain(call_scope *call, PyObject *object, const char *name, array_role role,
                nextok_array *array) {
    if (role == AS_OUTPUT) {
        return REFUSE(PyExc_TypeError, "%s is %.80R; an output must be an array", name, object);
    }
    *array = (nextok_array){.device = NEXTOK_CPU};
    gathering state = {call, name, role, array, .has_real = role == AS_LOGITS};
    size_t count = 0;
    object = simplify(&state, object);
    if (!measure(&state, object, &count)) {
        return false;
    }
    state.cells = allocate_cells(call, count);
    if (!state.cells || !gather(&state, object, 0)) {
        return false;
    }
    array->data = state.cells;
    array->dtype = gathered_dtype(&state);
    narrow(&state, array->dtype);
    set_dense_strides(array);
    return true;
}
