gradsync_test(settings)
