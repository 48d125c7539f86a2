#include "guards.h"

#include "harness.h"

#include <stdlib.h>
#include <unistd.h>

char *map_memory(size_t bytes, int protection) {
    void *start = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static void *guard_bytes(guarded_arrays *guards, const void *data, size_t bytes, int protection) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t usable = (bytes + page - 1) / page * page;
    char *start = map_memory(usable + 2 * page, PROT_NONE);
    if (start == NULL || mprotect(start + page, usable, PROT_READ | PROT_WRITE) != 0) {
        FAIL("cannot map %zu bytes", bytes);
        _Exit(EXIT_FAILURE);
    }
    guards->mappings[guards->count].start = start;
    guards->mappings[guards->count++].bytes = usable + 2 * page;
    void *copy = memcpy(start + page + (guards->at_end ? usable - bytes : 0), data, bytes);
    CHECK_EQUAL(mprotect(start + page, usable, protection), 0);
    return copy;
}

nextok_array guard(guarded_arrays *guards, nextok_array array, int protection) {
    if (present(array)) {
        array.data = guard_bytes(guards, array.data, span_bytes(array), protection);
    }
    return array;
}

const void *guard_list(guarded_arrays *guards, const void *list, size_t bytes) {
    return list == NULL ? NULL : guard_bytes(guards, list, bytes, PROT_READ);
}

void unmap_all(guarded_arrays *guards) {
    for (; guards->count > 0; guards->count--) {
        munmap(guards->mappings[guards->count - 1].start,
               guards->mappings[guards->count - 1].bytes);
    }
}
