gradsync_test(copy)
gradsync_test(cpu)
gradsync_test(settings)
