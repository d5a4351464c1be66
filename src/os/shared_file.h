/* Memory that processes share by passing the descriptor of a memfd. The file has no name, so nothing is left
 * behind and neither /dev/shm nor ptrace rights matter. A process holds and maps each file once, so ranks
 * that are threads of one process see it at the same address. */
#ifndef OS_SHARED_FILE_H
#define OS_SHARED_FILE_H

#include <gradsync/core.h>

struct shared_file;

gsync_status shared_file_create(size_t bytes, struct shared_file **file);

/* Takes over a descriptor from FD_OPEN, even on failure. */
gsync_status shared_file_adopt(int fd, struct shared_file **file);

void shared_file_release(struct shared_file *file);

int shared_file_descriptor(const struct shared_file *file);

/* A file only grows, so that no mapping of it can fault. */
gsync_status shared_file_grow(struct shared_file *file, uint64_t bytes);

/* Frees the pages of a range, which then reads as zeroes. */
void shared_file_discard(const struct shared_file *file, uint64_t offset, size_t bytes);

/* Maps the whole file, which must hold `bytes`, until its last release. Forked children do not get it. */
gsync_status shared_file_map(struct shared_file *file, size_t bytes, void **address);

/* Maps a part of the file for the caller to unmap, on a huge-page boundary if it is that large. */
gsync_status shared_file_map_range(const struct shared_file *file, uint64_t offset, size_t bytes,
                                   void **address);

#endif
