/* Samples from logits that are split by vocabulary over MPI's ranks, and checks each token against
 * an unsharded sampler's.
 *
 *     mpirun -n 3 example_shards_mpi */
#include <mpi.h>
#include <nextok.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCAB = 50257, ROWS = 3, STEPS = 16 };

static void check(nextok_error error) {
    if (error != NEXTOK_OK) {
        (void)fprintf(stderr, "nextok: %s\n", nextok_last_error());
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
}

/* All that nextok needs of a transport. On the CPU there is no stream. */
static int all_gather(void *context, const void *send, void *receive, size_t bytes, void *stream) {
    (void)stream;
    return MPI_Allgather(send, (int)bytes, MPI_BYTE, receive, (int)bytes, MPI_BYTE,
                         *(MPI_Comm *)context) != MPI_SUCCESS;
}

/* Stands in for the columns [start, stop) of a model's last layer. */
static void compute_logits(const int32_t previous[ROWS], int64_t start, int64_t stop,
                           float *logits) {
    for (int row = 0; row < ROWS; row++) {
        for (int64_t token = start; token < stop; token++) {
            const uint32_t mixed = (uint32_t)(token + 1) * (uint32_t)(previous[row] + 7919);
            *logits++ = (float)((mixed ^ mixed >> 13) * 2654435761U >> 24) / 16;
        }
    }
}

/* The same on every rank, as are all arguments but the logits. */
static void start_requests(nextok_sampler *sampler) {
    for (int slot = 0; slot < ROWS; slot++) {
        nextok_params params = nextok_default_params();
        params.top_k = slot == 0 ? 40 : (slot == 1 ? 0 : 5000);
        params.top_p = 0.9F;
        params.repetition_penalty = 1.3F;
        params.has_seed = true;
        params.seed = (uint64_t)slot;
        nextok_request request = nextok_default_request();
        request.slot = slot;
        request.params = &params;
        check(nextok_sampler_start(sampler, &request, 1, NULL));
    }
}

/* With a shard, every rank must call this. Without one, it works on whole rows. */
static void generate(const nextok_shard *shard, int32_t tokens[STEPS + 1][ROWS]) {
    static float logits[ROWS * VOCAB];
    static const int32_t slots[ROWS] = {0, 1, 2};
    const int64_t start = shard ? shard->start : 0;
    const int64_t stop = shard ? shard->stop : VOCAB;
    nextok_sampler *sampler = NULL;
    nextok_config config = nextok_default_config();
    config.vocab_size = VOCAB;
    config.slots = ROWS;
    config.threads = 1;
    config.shard = shard;
    check(nextok_sampler_create(&config, &sampler));
    start_requests(sampler);

    nextok_batch batch = nextok_default_batch();
    nextok_results results = nextok_default_results();
    batch.slots = nextok_vector(slots, NEXTOK_I32, NEXTOK_CPU, ROWS);
    batch.logits = nextok_matrix(logits, NEXTOK_F32, NEXTOK_CPU, ROWS, stop - start);
    for (int step = 0; step < STEPS; step++) {
        compute_logits(tokens[step], start, stop, logits);
        results.tokens = nextok_vector(tokens[step + 1], NEXTOK_I32, NEXTOK_CPU, ROWS);
        check(nextok_sampler_sample(sampler, &batch, &results));
    }
    nextok_sampler_destroy(sampler);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm group = MPI_COMM_WORLD;
    nextok_shard shard = nextok_default_shard();
    MPI_Comm_rank(group, &shard.rank);
    MPI_Comm_size(group, &shard.ranks);
    shard.start = (int64_t)VOCAB * shard.rank / shard.ranks;
    shard.stop = (int64_t)VOCAB * (shard.rank + 1) / shard.ranks;
    shard.all_gather = all_gather;
    shard.context = &group;

    int32_t sharded[STEPS + 1][ROWS] = {{0}};
    int32_t unsharded[STEPS + 1][ROWS] = {{0}};
    generate(&shard, sharded);
    generate(NULL, unsharded);
    const bool same = memcmp(sharded, unsharded, sizeof sharded) == 0;
    printf("rank %d, columns [%d, %d): %d tokens ending in %d, %s an unsharded sampler's\n",
           shard.rank, (int)shard.start, (int)shard.stop, STEPS * ROWS, sharded[STEPS][ROWS - 1],
           same ? "the same as" : "DIFFERENT from");
    MPI_Finalize();
    return same ? EXIT_SUCCESS : EXIT_FAILURE;
}
