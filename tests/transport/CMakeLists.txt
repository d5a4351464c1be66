gradsync_test(links)
gradsync_test(bad_buffers LABELS release-only) # the sanitizers check the buffers of system calls themselves
