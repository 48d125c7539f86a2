#include "harness.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

static atomic_int failures;

bool fail(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    flockfile(stdout);
    printf("FAILED %s:%d: ", file, line);
    vprintf(format, arguments);
    printf("\n");
    (void)fflush(stdout);
    funlockfile(stdout);
    va_end(arguments);
    failures++;
    return false;
}

bool check_equal(int64_t actual, int64_t expected, const char *text, const char *file, int line) {
    return actual == expected ||
           fail(file, line, "%s is %" PRId64 ", not %" PRId64, text, actual, expected);
}

void must_succeed(nextok_error error, const char *text, const char *file, int line) {
    if (error != NEXTOK_OK) {
        fail(file, line, "%s: error %d: %s", text, (int)error, nextok_last_error());
        _Exit(EXIT_FAILURE);
    }
}

int list_backends(backend backends[MAX_BACKENDS]) {
    int count = 1;
    backends[0] = reference_backend;
    for (int32_t i = 0; count < MAX_BACKENDS; i++) {
        const char *name = nextok_backend_name(i);
        if (name == NULL) {
            break;
        }
        if (strcmp(name, "reference") != 0) {
            backends[count++] =
                (backend){name, strcmp(name, "cuda") == 0 ? NEXTOK_CUDA(0) : NEXTOK_CPU};
        }
    }
    return count;
}

bool has_cuda(void) {
    backend backends[MAX_BACKENDS];
    for (int i = list_backends(backends); i-- > 0;) {
        if (backends[i].device != NEXTOK_CPU) {
            return true;
        }
    }
    return false;
}

nextok_config config_for(backend on, int64_t vocab_size, int64_t slots) {
    nextok_config config = nextok_default_config();
    config.vocab_size = vocab_size;
    config.slots = slots;
    config.backend = on.name;
    config.device = on.device;
    return config;
}

void run_on_backends(const char *name, void (*test)(backend), bool with_cuda) {
    backend backends[MAX_BACKENDS];
    int count = list_backends(backends);
    for (int i = 0; i < count; i++) {
        if (with_cuda || backends[i].device == NEXTOK_CPU) {
            printf("%s on %s\n", name, backends[i].name);
            (void)fflush(stdout);
            test(backends[i]);
        }
    }
}

void note_missing_cuda(void) {
    if (!has_cuda()) {
        const char *required = getenv("NEXTOK_REQUIRE_GPU");
        printf("CUDA skipped: it was not built, or there is no device\n");
        CHECK(required == NULL || strcmp(required, "1") != 0, "NEXTOK_REQUIRE_GPU=1 needs CUDA");
    }
}

void name_worker(int number) {
    char name[32];
    (void)snprintf(name, sizeof name, "worker %d", number);
    (void)prctl(PR_SET_NAME, name);
}

int failure_count(void) {
    return failures;
}

int finish(void) {
    printf(failures == 0 ? "passed\n" : "%d checks FAILED\n", failure_count());
    return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
