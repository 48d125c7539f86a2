/* Runs one row: has it decided, and records its token in the results and in the slot. */
#ifndef NT_DRIVER_ROW_H
#define NT_DRIVER_ROW_H

#include "primitives/backend.h"
#include "state/sequence_edits.h"

#if NT_HAS_PRIMITIVES
#include "step/step.h"
#endif
#if NT_SERVES_SHARDS
#include "shard/round.h"
#endif

/* A history of more tokens than this is worth the cluster's synchronising, to scan it together. */
#define NT_LONGEST_LONE_SCAN 16384

NT_INLINE bool nt_scans_together(const nt_state *state) {
    const nt_sequence_rules *sequence = &state->rules.sequence;
    return state->position - state->oldest > NT_LONGEST_LONE_SCAN &&
           (sequence->ngram_size || sequence->dry_window > NT_LONGEST_LONE_SCAN);
}

NT_INLINE uint32_t nt_scan_slot(nt_work *work, bool together, bool enters) {
    if (together) {
        nt_cluster_sync();
    }
    const nt_repeat_scan scan = nt_scan_of(&work->row.slot, !enters, enters);
    return nt_run_repeat_scan(work, &scan, together);
}

/* For the cluster's first group, or `together` for all, once the leader has appended the row's
 * token. */
NT_OUTLINE void nt_follow_token(nt_work *work, bool together) {
    const nt_row *row = &work->row;
    const bool leads = nt_cluster_rank() == 0;
    nt_group_sync();
    if (leads && row->state.position >= row->state.table_until) {
        nt_rebuild_table(&row->slot);
    }
    if (!row->state.rules.has_sequence_state) {
        return;
    }
    if (leads) {
        nt_begin_following(&row->slot, row->state.position - 1, true,
                           row->state.rules.extras.steering ? row->next_feedback : 0.0F);
    }
    const uint32_t repeats = nt_scan_slot(work, together, false);
    if (leads) {
        nt_open_edits(&row->slot, repeats);
    }
    if (repeats > 0) {
        nt_scan_slot(work, together, true);
    }
    if (leads) {
        nt_close_edits(&row->slot);
    }
}

/* Whether appending a token takes nt_follow_token too. */
NT_INLINE bool nt_needs_following(const nt_row *row) {
    return row->appends && (row->state.rules.has_sequence_state ||
                            row->state.position + 1 >= row->state.table_until);
}

/* Writes the row's token and appends it. The status that this gives is all of the row's. */
NT_INLINE nt_verdict nt_write_verdict(nt_row *row, const nt_job *job, nt_at result,
                                      nt_verdict verdict) {
    verdict.status |= row->status;
    if (NT_RARELY(verdict.token < 0)) {
        verdict.status = row->runs ? NEXTOK_STATUS_EMPTY : row->status;
        nt_blank_outputs(job, result);
    }
    nt_group_sync();
    if (nt_cluster_leader()) {
        nt_put_integer(&job->tokens, result, 0,
                       verdict.token < 0 ? job->fallback_token : verdict.token);
        if (verdict.token >= 0 && row->appends) {
            nt_push(&row->slot, &row->state, verdict.token);
        }
    }
    return verdict;
}

/* That, and all that follows from the token. */
NT_INLINE nt_verdict nt_record_verdict(nt_work *work, const nt_job *job, nt_at result,
                                       nt_verdict verdict) {
    const bool follows = verdict.token >= 0 && nt_needs_following(&work->row);
    const bool together = NT_RARELY(follows) && nt_scans_together(&work->row.state);
    verdict = nt_write_verdict(&work->row, job, result, verdict);
    if (NT_RARELY(follows) && (together || nt_cluster_rank() == 0)) {
        nt_follow_token(work, together);
    }
    return verdict;
}

NT_INLINE nt_verdict nt_decide_row(nt_work *work, const nt_job *job, nt_form form, nt_at result,
                                   int32_t proposal) {
#if NT_SERVES_SHARDS
    if (NT_RARELY(form.ranks)) {
        return nt_decide_on_shard(work, job, result);
    }
#endif
    return nt_decide(work, job, form, result, proposal);
}

/* Runs a row that the leader has set up. */
NT_INLINE nt_verdict nt_run_row(nt_work *work, const nt_job *job, nt_form form, nt_at result,
                                int32_t proposal) {
    nt_row *row = &work->row;
    nt_verdict verdict = {-1, 0};
    nt_group_sync();
    if (row->runs) {
        verdict = nt_decide_row(work, job, form, result, proposal);
    }
    return nt_record_verdict(work, job, result, verdict);
}

#endif
