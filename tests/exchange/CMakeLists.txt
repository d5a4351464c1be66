include(../device/backends.cmake)

gradsync_backend_test(collectives LABELS threads)
gradsync_backend_test(vector)
gradsync_backend_test(reducer LABELS threads)
gradsync_test(hosts LABELS release-only)
