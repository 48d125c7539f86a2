/* What a job on one shard of the vocabulary has besides the rest. A call there is several jobs,
 * with an all-gather between each two: each reads the messages of one round, and writes the next.
 */
#ifndef NT_CORE_SHARDING_H
#define NT_CORE_SHARDING_H

#include "core/base.h"

/* The rounds, in order. A call has the first, and those of the others that it may need. */
typedef enum nt_round_name {
    NT_NO_ROUND,
    NT_OFFER, /* each rank's leading tokens or its records, and top-k's first digit */
    NT_WEIGH, /* what ranks before each record, and top-k's second digit */
    NT_THIRD_COUNT,
    NT_LAST_COUNT,
    NT_FIRST_MASS, /* the four digits of top-p's last value, for a call that needs the kept set */
    NT_LAST_MASS = NT_FIRST_MASS + 3,
    NT_REPORT /* sums for the logprobs */
} nt_round_name;

/* Messages are made of 16-bit halves, in which their lengths and offsets are counted. */
typedef uint16_t nt_half;

typedef struct nt_sharding {
    nt_half *outbox;              /* [rows][outbox_length] */
    const nt_half *inbox;         /* [ranks][rows][inbox_length] */
    struct nt_progress *progress; /* [rows] */
    int32_t rows;                 /* of logits */
    int32_t rank;
    nt_round_name reads;
    nt_round_name writes; /* none in the last job, which alone writes outputs and changes slots */
    int32_t inbox_length;
    int32_t outbox_length;
    int32_t count_halves; /* of a count or a column: 1 if every shard is narrow enough, else 2 */
    bool weighs;          /* the call has NT_WEIGH */
    bool selects;         /* and the rounds of counts */
    bool needs_logit;     /* its logprobs need the drawn token's logit, which one rank has */
} nt_sharding;

#endif
