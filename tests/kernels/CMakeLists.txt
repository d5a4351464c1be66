gradsync_test(reduce)
