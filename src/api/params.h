/* Checks a request's parameters. */
#ifndef NT_API_PARAMS_H
#define NT_API_PARAMS_H

#include "api/sampler.h"

nextok_error nt_check_convention(int64_t convention);

/* Checks the parameters that a call without slots has too. */
nextok_error nt_check_sampling(const nextok_params *params);

/* Checks everything but a bias's being listed twice, which takes memory to find. */
nextok_error nt_check_params(const nextok_sampler *sampler, const nextok_params *params);

/* `seen` is a zeroed bitmap of the vocabulary, and is left so unless this fails. */
nextok_error nt_check_distinct_biases(const nextok_params *params, uint32_t *seen);

#endif
