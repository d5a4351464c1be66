gradsync_test(arena)
