gradsync_test(health LABELS threads)
