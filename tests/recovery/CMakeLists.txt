gradsync_test(shrink LABELS threads)
gradsync_test(rejoin)
gradsync_test(hosts)
