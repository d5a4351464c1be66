include(model.cmake)

gradsync_reducer_test(strategies)
gradsync_reducer_test(overlap LABELS threads)
gradsync_reducer_test(errors)
gradsync_reducer_test(compression)
gradsync_reducer_test(stats)
gradsync_reducer_test(hosts LABELS release-only)
gradsync_reducer_test(allocation LABELS release-only)
