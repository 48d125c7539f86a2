/* Prints what a few calls give, using only the first fields of each option struct. Each struct ends
 * at a page that cannot be read, so the library must keep to its `size`. */
#include <nextok.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef OLDER_HEADER
_Static_assert(sizeof(nextok_drafts) == offsetof(nextok_drafts, tokens) + sizeof(nextok_array),
               "this must be compiled with the shortened header");
#endif

enum { ROWS = 2, VOCAB = 100, STEPS = 8 };

static float logits[2 * ROWS][VOCAB];
static const int32_t slots[ROWS] = {0, 1};

static void check(nextok_error error) {
    if (error != NEXTOK_OK) {
        (void)fprintf(stderr, "%s\n", nextok_last_error());
        exit(EXIT_FAILURE);
    }
}

static const void *copy_to_edge(const void *data, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *start = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page, page, PROT_NONE) != 0) {
        perror("guard page");
        exit(EXIT_FAILURE);
    }
    return memcpy(start + page - bytes, data, bytes);
}

#define AT_EDGE(options) copy_to_edge(&(options), sizeof(options))

static void start(nextok_sampler *sampler) {
    static const int32_t prompt[] = {10, 21, 32};
    nextok_request requests[ROWS];
    for (int row = 0; row < ROWS; row++) {
        nextok_params params = nextok_default_params();
        params.top_k = 20;
        params.repetition_penalty = 1.5F;
        params.has_seed = true;
        params.seed = row;
        requests[row] = nextok_default_request();
        requests[row].slot = slots[row];
        requests[row].params = AT_EDGE(params);
        requests[row].prompt = nextok_vector(prompt, NEXTOK_I32, NEXTOK_CPU, 3);
    }
    check(nextok_sampler_start(sampler, AT_EDGE(requests), ROWS, NULL));
}

static nextok_batch batch_of(int64_t rows) {
    nextok_batch batch = nextok_default_batch();
    batch.logits = nextok_matrix(logits, NEXTOK_F32, NEXTOK_CPU, rows, VOCAB);
    return batch;
}

static void sample(nextok_sampler *sampler) {
    int32_t tokens[ROWS];
    float logprob[ROWS];
    nextok_batch batch = batch_of(ROWS);
    nextok_results results = nextok_default_results();
    batch.slots = nextok_vector(slots, NEXTOK_I32, NEXTOK_CPU, ROWS);
    results.tokens = nextok_vector(tokens, NEXTOK_I32, NEXTOK_CPU, ROWS);
    results.logprob = nextok_vector(logprob, NEXTOK_F32, NEXTOK_CPU, ROWS);
    check(nextok_sampler_sample(sampler, AT_EDGE(batch), AT_EDGE(results)));
    printf("sample %d %a %d %a\n", tokens[0], logprob[0], tokens[1], logprob[1]);
}

static void verify(nextok_sampler *sampler) {
    const int32_t guesses[ROWS] = {10, 20};
    int32_t tokens[ROWS][2];
    nextok_batch batch = batch_of(INT64_C(2) * ROWS);
    nextok_drafts drafts = nextok_default_drafts();
    nextok_results results = nextok_default_results();
    batch.slots = nextok_vector(slots, NEXTOK_I32, NEXTOK_CPU, ROWS);
    drafts.tokens = nextok_matrix(guesses, NEXTOK_I32, NEXTOK_CPU, ROWS, 1);
    results.tokens = nextok_matrix(tokens, NEXTOK_I32, NEXTOK_CPU, ROWS, 2);
    check(nextok_sampler_verify(sampler, AT_EDGE(batch), AT_EDGE(drafts), AT_EDGE(results)));
    printf("verify %d %d %d %d\n", tokens[0][0], tokens[0][1], tokens[1][0], tokens[1][1]);
}

static void sample_without_slots(void) {
    const float greedy = 0;
    int32_t tokens[ROWS];
    nextok_settings settings = nextok_default_settings();
    nextok_batch batch = batch_of(ROWS);
    nextok_results results = nextok_default_results();
    settings.temperature = nextok_scalar(&greedy, NEXTOK_F32);
    results.tokens = nextok_vector(tokens, NEXTOK_I32, NEXTOK_CPU, ROWS);
    check(nextok_sample(AT_EDGE(settings), AT_EDGE(batch), AT_EDGE(results)));
    printf("greedy %d %d\n", tokens[0], tokens[1]);
}

int main(void) {
    for (int i = 0; i < 2 * ROWS * VOCAB; i++) {
        logits[i / VOCAB][i % VOCAB] = (float)(i % 11);
    }
    nextok_config config = nextok_default_config();
    nextok_sampler *sampler = NULL;
    config.vocab_size = VOCAB;
    config.slots = ROWS;
    check(nextok_sampler_create(AT_EDGE(config), &sampler));
    start(sampler);
    for (int step = 0; step < STEPS; step++) {
        sample(sampler);
        verify(sampler);
    }
    nextok_sampler_destroy(sampler);
    sample_without_slots();
    return 0;
}
