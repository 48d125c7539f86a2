/* Valid calls that use most of their arguments, for tests of something other than the results. */
#ifndef TESTS_EXAMPLES_H
#define TESTS_EXAMPLES_H

#include "call.h"
#include "workload.h"

#define EXAMPLE_DRAFTS 2
#define EXAMPLE_TOP_LOGPROBS 5

/* Random requests for slots [0, count), each with a prompt of 20 tokens and an output of 5. */
nextok_request *example_requests(workload *source, pool *owner, int64_t count);

/* A call on slots [0, rows), or without slots. Its dense arrays have shapes and types that depend
 * on the arguments alone. */
call example_call(workload *source, pool *owner, operation kind, int64_t rows, nextok_dtype dtype);

#endif
