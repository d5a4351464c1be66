#ifndef CLI_ORDER_H
#define CLI_ORDER_H

/* For qsort, of doubles. */
static inline int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

#endif
