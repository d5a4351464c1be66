gradsync_test(copy)
gradsync_test(settings)
