/* Runs one request of a job: sets up its row, has the back end decide it, and records the token.
 *
 * Verification is plain decoding that goes on while the token drawn is one of the drafts. So each
 * position sees the earlier ones by construction, and rows after a rejection are never read. */
#ifndef NT_CORE_REQUEST_H
#define NT_CORE_REQUEST_H

#include "core/drafts.h"
#include "core/output.h"

typedef struct nt_verdict {
    int32_t token;   /* -1: nothing could be drawn */
    uint32_t status; /* NAN and INF */
} nt_verdict;

/* A back end's memory for one crew. */
typedef struct nt_work nt_work;

/* Defined by the back end. Decides the row and writes its nt_outputs, unless nothing can be drawn.
 * `proposal` is the token to score, or the draft to test against the row's residual, or -1.
 * On return no thread of the crew will read the slot again. */
NT_INLINE nt_verdict nt_decide(nt_work *work, nt_row *row, const nt_job *job, nt_at result,
                               int32_t proposal);

/* Defined by the back end: a hint that these logits may be the next to be read. */
NT_INLINE void nt_expect_logits(const nt_job *job, nt_at source);

typedef struct nt_walk {
    nt_place place;
    nt_tree tree;
    int32_t node; /* the last draft accepted */
    uint32_t status;
} nt_walk;

NT_INLINE nt_walk nt_begin_walk(const nt_job *job, int32_t request) {
    nt_walk walk;
    walk.place.request = job->inner > 1 ? nt_row_at(request / job->inner, request % job->inner)
                                        : nt_row_at(request, 0);
    walk.place.source = walk.place.request;
    walk.place.result = walk.place.request;
    walk.node = NT_ROOT;
    walk.status = 0;
    memset(&walk.tree, 0, sizeof walk.tree);
    if (job->task == NT_VERIFY) {
        walk.tree = nt_read_tree(job, request);
        if (walk.tree.count >= 0) {
            walk.place.source = nt_row_after(&job->drafts, walk.tree, NT_ROOT);
        }
    }
    return walk;
}

NT_INLINE int64_t nt_proposal(const nt_job *job, const nt_walk *walk) {
    if (job->task == NT_SCORE) {
        return nt_integer(&job->scored, walk->place.request);
    }
    const bool tested = job->task == NT_VERIFY && nt_given(&job->drafts.probs);
    return tested ? nt_draft_token(&job->drafts, walk->tree, walk->node + 1) : -1;
}

/* For the leader: admits the row, then applies what its task adds to the rules. */
NT_INLINE void nt_set_up_row(const nt_job *job, const nt_walk *walk, int64_t slot_id, bool repeated,
                             int64_t proposal, nt_row *row) {
    nt_admit(job, &walk->place, slot_id, repeated, row);
    if (job->task == NT_SAMPLE) {
        return;
    }
    if (job->task == NT_SCORE && proposal < 0) {
        row->runs = false;
        row->status = 0;
    } else if (row->runs && (walk->tree.count < 0 || proposal >= job->vocab)) {
        row->runs = false;
        row->status = NEXTOK_STATUS_BAD_INPUT;
    } else if (job->task == NT_VERIFY && proposal >= 0) {
        const nt_at draft = nt_draft_at(&job->drafts, walk->tree, walk->node + 1);
        row->residual.draft_probs = nt_entry(&job->drafts.probs, draft);
        row->residual.dtype = job->drafts.probs.dtype;
    }
}

/* Runs the walk's current row. Returns its token, or -1 if it has none. */
NT_INLINE int32_t nt_run_row(nt_work *work, nt_row *row, const nt_job *job, nt_walk *walk,
                             int64_t proposal) {
    nt_verdict verdict = {-1, 0};
    if (row->runs) {
        verdict = nt_decide(work, row, job, walk->place.result, (int32_t)NT_MAX(proposal, -1));
    }
    const bool drawn = verdict.token >= 0;
    walk->status |= row->runs && !drawn ? NEXTOK_STATUS_EMPTY : row->status | verdict.status;
    if (!drawn) {
        nt_blank_outputs(job, walk->place.result);
    }
    if (nt_crew_leader()) {
        nt_put_integer(&job->tokens, walk->place.result, 0,
                       drawn ? verdict.token : job->fallback_token);
        if (drawn && row->appends) {
            nt_state state = row->state;
            nt_push(&row->slot, &state, verdict.token);
        }
    }
    return verdict.token;
}

NT_INLINE bool nt_is_stop_token(const nt_row *row, int32_t token) {
    bool found = false;
    NT_TEAM_FOR(i, row->state.rules.stop_count) {
        found |= row->slot.stops[i] == token;
    }
    return nt_team_any(found);
}

/* Moves on to the row after the draft that `token` accepts. False if the request ends here. */
NT_INLINE bool nt_follow_draft(const nt_job *job, const nt_row *row, nt_walk *walk, int32_t token) {
    const nt_drafts *drafts = &job->drafts;
    const int32_t node =
        token < 0 ? NT_NO_NODE : nt_find_child(drafts, walk->tree, walk->node, token);
    const int32_t depth = walk->place.result.inner;
    if (node != NT_NO_NODE && nt_crew_leader()) {
        nt_put_integer(&drafts->path, walk->place.request, depth, node);
    }
    if (node != NT_NO_NODE && !nt_is_stop_token(row, token)) {
        walk->node = node;
        walk->place.source = nt_row_after(drafts, walk->tree, node);
        walk->place.result.inner++;
        nt_crew_sync(); /* the next row reads what the leader appended */
        return true;
    }
    const int32_t accepted = depth + (node != NT_NO_NODE);
    if (nt_crew_leader()) {
        nt_put_integer(&drafts->accepted, walk->place.request, 0, accepted);
    }
    NT_CREW_FOR(i, drafts->most - accepted) {
        nt_put_integer(&drafts->path, walk->place.request, accepted + i, -1);
    }
    NT_CREW_FOR(i, drafts->most - depth) {
        nt_put_integer(&job->tokens, nt_row_at(walk->tree.request, depth + 1 + i), 0, -1);
    }
    for (int32_t i = depth + 1; (job->wants_logprobs || job->wants_kept) && i <= drafts->most;
         i++) {
        nt_blank_outputs(job, nt_row_at(walk->tree.request, i));
    }
    return false;
}

/* `row` is memory that the team shares. `repeated`: another row has this slot, and one appends. */
NT_INLINE void nt_run_request(nt_work *work, nt_row *row, const nt_job *job, int32_t request,
                              int64_t slot_id, bool repeated) {
    nt_walk walk = nt_begin_walk(job, request);
    int32_t token = -1;
    do {
        const int64_t proposal = nt_proposal(job, &walk);
        if (nt_team_leader()) {
            nt_set_up_row(job, &walk, slot_id, repeated, proposal, row);
        }
        nt_team_sync();
        if (job->task == NT_VERIFY && row->runs && walk.node + 1 < walk.tree.count) {
            nt_expect_logits(job, nt_row_after(&job->drafts, walk.tree, walk.node + 1));
        }
        token = nt_run_row(work, row, job, &walk, proposal);
    } while (job->task == NT_VERIFY && nt_follow_draft(job, row, &walk, token));
    if (nt_crew_leader()) {
        nt_put_integer(&job->status, walk.place.request, 0, (int32_t)walk.status);
    }
}

#endif
