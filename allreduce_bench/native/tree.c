/* A large group takes its turns through a tree, so that no rank has to signal every other.
 *
 * A rank counts its arrival at its parent node. The last to arrive there combines the children's messages
 * and goes on to the next node, so nobody waits on the way up. The last at the root releases all ranks
 * with one write. Children are combined in a fixed order, so a sum does not depend on who came last. */
#include "dtypes.h"
#include "shm_group.h"

enum { CALLS_DIFFER = COLLECTIVE_COUNT }; /* a node's code, if the calls below it are not all the same */
enum { STEP_BITS = 16 };                  /* `progress` has the turn, and then the steps taken since */

/* The values that the ranks' messages carry, if any. */
typedef struct {
    Kernel kernel;
    size_t count, start; /* `start` is their offset in a message */
} Payload;

static Header *leaf_of(const ShmGroup *group, size_t rank) {
    return (Header *)((char *)head_of(group, rank) + group->message_offset);
}

static const TreeNode *root_node(const ShmGroup *group) { return group->path + group->level_count - 1; }

static void combine_children(const TreeNode *node, Signature own, const Payload *payload) {
    int agree = 1;
    for (size_t child = 0; child < node->child_count; child++)
        agree &= node->children[child]->code == own.code && node->children[child]->bytes == own.bytes;
    if (agree && payload)
        payload->kernel((const char *const *)node->children, node->child_count, payload->start,
                        (char *)node->message + payload->start, payload->count, 1);
    node->message->code = agree ? own.code : CALLS_DIFFER, node->message->bytes = own.bytes;
}

/* Takes one turn. With a signature, it also combines the messages. */
static int take_turn(ShmGroup *group, const Signature *own, const Payload *payload) {
    const TreeNode *node = group->path, *root = root_node(group);
    uint32_t turn = ++group->turn;
    for (; node <= root && atomic_fetch_add(&node->holder->arrivals, 1) + 1 == node->child_count; node++) {
        atomic_store_explicit(&node->holder->arrivals, 0, memory_order_relaxed);
        if (own) combine_children(node, *own, payload);
    }
    if (node > root) {
        atomic_store(&root->message->turn, turn);
        if (root->holder->sleepers_at_root) wake_sleepers(&root->message->turn);
    }
    /* Only now, so that a rank which dies on its way up is found to be late. */
    atomic_store_explicit(&head_of(group, group->rank)->progress, turn << STEP_BITS, memory_order_release);
    return node > root ? 0 : wait_in_tree(group, &root->message->turn, turn, &root->holder->sleepers_at_root);
}

int tree_barrier(ShmGroup *group) { return take_turn(group, NULL, NULL); }

static int take_first_turn(ShmGroup *group, Signature own, const Payload *payload) {
    Header *leaf = leaf_of(group, group->rank);
    leaf->code = own.code, leaf->bytes = own.bytes;
    if (take_turn(group, &own, payload)) return ABORTED;
    if (root_node(group)->message->code != CALLS_DIFFER) return 0;
    for (size_t rank = 0; rank < group->size; rank++)
        group->signatures[rank] = (Signature){leaf_of(group, rank)->code, leaf_of(group, rank)->bytes};
    return tree_barrier(group) ? ABORTED : DISAGREED; /* no leaf may change until all have read it */
}

int compare_calls_in_tree(ShmGroup *group, Signature own) { return take_first_turn(group, own, NULL); }

/* Returns the size of the call's values, in the form in which partial results are held. */
static size_t payload_bytes(const ShmCall *call) {
    size_t dtype = dtype_of(call);
    if (!needs_wide_form(dtype, op_of(call))) return call->bytes;
    return call->bytes / itemsize_of(dtype) * wide_itemsize_of(dtype);
}

int fits_in_tree(const ShmCall *call) { return payload_bytes(call) <= TREE_MESSAGE_BYTES; }

/* Runs a short reduction in one turn. Every rank takes what it needs from the root's message. */
int reduce_in_tree(ShmGroup *group, const ShmCall *call) {
    size_t dtype = dtype_of(call), itemsize = itemsize_of(dtype), bytes = payload_bytes(call);
    int is_wide = needs_wide_form(dtype, op_of(call));
    size_t held_dtype = is_wide ? wide_dtype_of(dtype) : dtype;
    Payload payload = {kernel_for(group->instruction_set, held_dtype, op_of(call)), bytes / itemsize_of(held_dtype),
                       bytes <= LINE - sizeof(Header) ? sizeof(Header) : LINE};
    char *values = (char *)leaf_of(group, group->rank) + payload.start;
    if (is_wide) widen_values(dtype, call->in, values, call->bytes / itemsize);
    else memcpy(values, call->in, bytes);
    int error = take_first_turn(group, signature_of(call), &payload);
    if (error || (collective_of(call) == REDUCE && group->rank != root_of(call))) return error;
    Span own = {0, call->bytes};
    if (collective_of(call) == REDUCE_SCATTER) own = chunk_span(call, NULL, chunk_of(group, call), group->rank);
    const char *totals = (char *)root_node(group)->message + payload.start;
    if (is_wide)
        return means_of_wide_sums(dtype, totals + own.start / itemsize * wide_itemsize_of(dtype), call->out,
                                  own.bytes / itemsize, call->divisor);
    memcpy(call->out, totals + own.start, own.bytes);
    return 0;
}

/* Between two turns, a rank may report steps, counted from 1, for which one other rank waits. */
void report_step(ShmGroup *group, size_t step) {
    PartHead *head = head_of(group, group->rank);
    atomic_store(&head->progress, (group->turn << STEP_BITS) + step);
    if (head->sleepers) wake_sleepers(&head->progress);
}

int wait_for_step(ShmGroup *group, size_t peer, size_t step) {
    PartHead *head = head_of(group, peer);
    return wait_in_tree(group, &head->progress, (group->turn << STEP_BITS) + step, &head->sleepers);
}
