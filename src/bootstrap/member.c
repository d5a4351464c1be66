#include "bootstrap/member.h"

#include <stdio.h>

const char *member_describe(const struct job_member *member, int rank, char text[RANK_TEXT_MAX]) {
    snprintf(text, RANK_TEXT_MAX, "rank %d (%.63s, pid %d)", rank, member->name, member->pid);
    return text;
}
