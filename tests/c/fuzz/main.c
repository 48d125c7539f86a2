/* Drives the target in a build without libFuzzer. */
#include "fuzz.h"

#include <stdio.h>

#define MOST_BYTES 4096
#define RANDOM_INPUTS (TESTS_EMULATED ? 50 : 1500)

static void replay(const char *path) {
    uint8_t bytes[MOST_BYTES];
    FILE *file = fopen(path, "rb");
    if (file == NULL) {
        FAIL("cannot read %s", path);
        return;
    }
    LLVMFuzzerTestOneInput(bytes, fread(bytes, 1, sizeof bytes, file));
    (void)fclose(file);
}

/* Zeros are the tame choices, without which few calls would be taken. */
static void try_random_input(uint64_t seed) {
    uint8_t bytes[400];
    rng random = {seed};
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = one_in(&random, 4) ? 0 : (uint8_t)random_bits(&random);
    }
    LLVMFuzzerTestOneInput(bytes, sizeof bytes);
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        replay(argv[i]);
    }
    for (uint64_t seed = 0; argc == 1 && seed < RANDOM_INPUTS; seed++) {
        try_random_input(seed);
    }
    return finish();
}
