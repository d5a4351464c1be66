/* Which tensors travel together, and in what order. A plan depends only on the shapes and on settings that
 * ranks share, not on strides, addresses, the transport or the number of ranks. */
#ifndef REDUCER_BUCKET_LAYOUT_H
#define REDUCER_BUCKET_LAYOUT_H

#include "group/agree.h"
#include "reducer/view.h"

#define NO_SLOT SIZE_MAX

enum { TENSORS_MAX = 1 << 24 };

struct slot {
    struct shape shape;
    size_t bucket;
    size_t start; /* elements before it in its bucket */
    size_t next;  /* the bucket's next tensor, a later one of the list; or NO_SLOT */
};

/* Small tensors of one type, or a single large one, which travels in pieces of at most bucket_bytes. */
struct bucket {
    size_t first_slot, slots;
    size_t count;
    size_t position; /* elements in the buckets before it */
    size_t offset;   /* bytes before it in a slab, which holds all buckets */
    gsync_dtype dtype;
    bool dense; /* never compressed */
};

struct plan_limits {
    size_t tensors, count;
    size_t bucket_bytes, dense_below;
};

struct plan {
    struct plan_limits limits;
    bool bound; /* nothing below is set until then */
    size_t slot_count, bucket_count, count, slab_bytes;
    uint64_t digest;
    struct slot *slots;     /* in the order of the list */
    struct bucket *buckets; /* in the order of travel */
};

gsync_status plan_init(struct plan *plan, const struct plan_limits *limits);
void plan_release(struct plan *plan);

/* The largest slab_bytes of any plan within the limits, with no element wider than `element_size`. */
size_t plan_slab_limit(const struct plan_limits *limits, size_t element_size);

/* Gives shape 0, 1 and so on. */
typedef gsync_status shape_reader(void *context, size_t index, struct shape *shape);

/* The first list binds the plan, and later ones must match it. A failure changes nothing. */
gsync_status plan_adopt(struct plan *plan, size_t count, shape_reader *read, void *context);

/* Binds the plan anew, to one flat buffer. */
gsync_status plan_flat(struct plan *plan, size_t count, gsync_dtype dtype);

/* How a list stands to the plan: it holds the tensors once for each device of the space. */
enum type_rule {
    TYPES_EXACT,
    TYPES_WIDENED, /* 16-bit tensors stand as float32 in the plan */
    TYPES_ANY      /* for a bound plan only */
};

/* Checks all of a list, and adopts its shapes. A failure changes nothing. */
gsync_status plan_adopt_tensors(struct plan *plan, struct space *space, const gsync_tensor *tensors,
                                size_t count, enum type_rule rule);

/* Checks entry `index` of such a list against a bound plan. */
gsync_status plan_view(const struct plan *plan, struct space *space, const gsync_tensor *tensor, size_t index,
                       enum type_rule rule, struct view *view);

/* For struct facts: each tensor's shape, and then their number. */
bool plan_fact(const void *plan, size_t index, char text[AGREE_RECORD_MAX]);

/* Where a tensor lies in a slab, and in the residual. */
gsync_memory plan_place(const struct plan *plan, size_t slot, gsync_memory slab);
size_t plan_position(const struct plan *plan, size_t slot);

/* The elements of a tensor that lie in `range` of its bucket, counted from the tensor's start. */
struct range plan_overlap(const struct plan *plan, size_t slot, struct range range);
struct range plan_shard(const struct plan *plan, size_t slot, int rank, int ranks);

#endif
