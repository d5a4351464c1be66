/* A member is a rank of the job, as opposed to a rank of one of the job's groups. */
#ifndef BOOTSTRAP_MEMBER_H
#define BOOTSTRAP_MEMBER_H

#include <stdint.h>

enum { JOB_MEMBERS_MAX = 65536, RANK_TEXT_MAX = 112 };

/* The process and host of a member. This is the part of the peer info that the upper layers use. */
struct job_member {
    int host;         /* equal for members that can pass descriptors to each other, and only for those */
    uint64_t process; /* its process_token */
    int pid;
    int cores;     /* of its host: the cores that any member there may run on, or their quota if less */
    char name[64]; /* of its host */
};

/* Writes "rank 2 (node7, pid 3811)", and returns `text`. */
const char *member_describe(const struct job_member *member, int rank, char text[RANK_TEXT_MAX]);

#endif
