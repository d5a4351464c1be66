gradsync_test(cpu)
