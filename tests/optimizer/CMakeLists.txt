include(../reducer/model.cmake)

gradsync_reducer_test(sync LABELS threads)
gradsync_reducer_test(backend LABELS threads)
gradsync_reducer_test(state)
gradsync_reducer_test(survival)
gradsync_reducer_test(repeat LABELS release-only)
gradsync_reducer_test(limits LABELS release-only)
