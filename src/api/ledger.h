/* What the host knows of each slot. Only host calls change these things, so its copy is exact. */
#ifndef NT_API_LEDGER_H
#define NT_API_LEDGER_H

#include "api/sampler.h"

/* Gets ready to give the slot these parameters: copies the lists that its device will not hold
 * whole, and allocates its annex if need be. Nothing shows until nt_settle_entry. */
nextok_error nt_prepare_entry(nextok_sampler *sampler, int64_t slot, const nextok_params *params,
                              bool uses_annex);

/* Makes the prepared parameters the slot's if `done`, and else drops them. Does nothing if there
 * are none. */
void nt_settle_entry(nextok_sampler *sampler, int64_t slot, bool done);

void nt_stop_entry(nextok_sampler *sampler, int64_t slot);

/* The slot's annex; all NULL if it has none. */
nt_annex nt_annex_of(const nextok_sampler *sampler, int64_t slot);

/* Copies a list to *end and moves that past it. Gives the copy, or NULL if it is empty. */
const int32_t *nt_copy_ids(const int32_t *list, size_t length, int32_t **end);

void nt_free_ledger(nextok_sampler *sampler);

#endif
