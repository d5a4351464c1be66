gradsync_test(links)
