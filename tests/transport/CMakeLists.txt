gradsync_test(arena)
gradsync_test(links)
