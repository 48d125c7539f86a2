/* Copies of arrays that touch a page which no access may reach. */
#ifndef TESTS_GUARDS_H
#define TESTS_GUARDS_H

#include "arrays.h"

#include <sys/mman.h>

#define MOST_GUARDED 32

typedef struct guarded_arrays {
    bool at_end; /* else each array begins where a guard page ends */
    int count;
    struct {
        void *start;
        size_t bytes;
    } mappings[MOST_GUARDED];
} guarded_arrays;

/* Reserves pages, which cost nothing until they are touched. NULL if there is no room. */
char *map_memory(size_t bytes, int protection);

/* The copies live until unmap_all. A list is read-only. */
nextok_array guard(guarded_arrays *guards, nextok_array array, int protection);
const void *guard_list(guarded_arrays *guards, const void *list, size_t bytes);
void unmap_all(guarded_arrays *guards);

#endif
