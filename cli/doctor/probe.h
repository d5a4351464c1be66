/* Measures the link between two ranks. */
#ifndef CLI_DOCTOR_PROBE_H
#define CLI_DOCTOR_PROBE_H

#include <gradsync/group.h>

struct link_speed {
    double round_trip_us, bytes_a_second;
    bool starved; /* the ranks waited so long for cores that the link may be much faster */
};

/* Both ranks call it, and the lower one learns the speed. Exits with an error if the link fails or changes
 * the data. */
struct link_speed probe_link(gsync_group *group, int peer);

#endif
