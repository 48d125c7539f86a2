/* One request's drafts, as a tree. A chain is the tree in which each draft follows the one before.
 */
#ifndef NT_CORE_DRAFTS_H
#define NT_CORE_DRAFTS_H

#include "core/job.h"

/* The node before any draft. */
#define NT_ROOT (-1)
#define NT_NO_NODE (-2)

typedef struct nt_tree {
    int64_t first; /* in a ragged call, the index of the request's first draft */
    int32_t request;
    int32_t count; /* -1 if the request's drafts are invalid */
} nt_tree;

NT_INLINE nt_at nt_draft_at(const nt_drafts *drafts, nt_tree tree, int32_t node) {
    return nt_given(&drafts->ends) ? nt_row_at(tree.first + node, 0)
                                   : nt_row_at(tree.request, node);
}

/* The row of logits that follows a node. */
NT_INLINE nt_at nt_row_after(const nt_drafts *drafts, nt_tree tree, int32_t node) {
    return nt_given(&drafts->ends) ? nt_row_at(tree.first + tree.request + node + 1, 0)
                                   : nt_row_at(tree.request, node + 1);
}

NT_INLINE int64_t nt_draft_token(const nt_drafts *drafts, nt_tree tree, int32_t node) {
    return node < tree.count ? nt_integer(&drafts->tokens, nt_draft_at(drafts, tree, node)) : -1;
}

NT_INLINE int64_t nt_draft_parent(const nt_drafts *drafts, nt_tree tree, int32_t node) {
    return nt_given(&drafts->parents)
               ? nt_integer(&drafts->parents, nt_draft_at(drafts, tree, node))
               : node - 1;
}

/* Whether the node's ancestors end at the root, with no cycle and no index out of range. */
NT_INLINE bool nt_is_rooted(const nt_drafts *drafts, nt_tree tree, int64_t node) {
    for (int32_t steps = 0; steps < tree.count && node >= 0 && node < tree.count; steps++) {
        node = nt_draft_parent(drafts, tree, (int32_t)node);
    }
    return node == NT_ROOT;
}

NT_INLINE nt_tree nt_read_tree(const nt_job *job, int32_t request) {
    const nt_drafts *drafts = &job->drafts;
    nt_tree tree = {0, request, drafts->most};
    if (nt_given(&drafts->ends)) {
        const int64_t end = nt_integer(&drafts->ends, nt_row_at(request, 0));
        tree.first = request > 0 ? nt_integer(&drafts->ends, nt_row_at(request - 1, 0)) : 0;
        const bool last = request == job->requests - 1;
        const bool valid = tree.first >= 0 && end >= tree.first &&
                           end - tree.first <= drafts->most &&
                           (last ? end == drafts->total : end <= drafts->total);
        tree.count = valid ? (int32_t)(end - tree.first) : -1;
    }
    bool bad = false;
    NT_TEAM_FOR(node, tree.count) {
        const int64_t token = nt_draft_token(drafts, tree, node);
        bad |= token >= job->vocab ||
               (token >= 0 && nt_given(&drafts->parents) && !nt_is_rooted(drafts, tree, node));
    }
    tree.count = nt_team_any(bad) ? -1 : tree.count;
    return tree;
}

/* The first draft that follows `parent` and is `token`, or NT_NO_NODE. */
NT_INLINE int32_t nt_find_child(const nt_drafts *drafts, nt_tree tree, int32_t parent,
                                int32_t token) {
    const bool chain = !nt_given(&drafts->parents);
    const int32_t end = chain ? NT_MIN(parent + 2, tree.count) : tree.count;
    for (int32_t node = chain ? parent + 1 : 0; node < end; node++) {
        if (nt_draft_token(drafts, tree, node) == token &&
            nt_draft_parent(drafts, tree, node) == parent) {
            return node;
        }
    }
    return NT_NO_NODE;
}

#endif
