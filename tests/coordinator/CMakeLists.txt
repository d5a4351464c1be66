include(../device/backends.cmake)

gradsync_backend_test(assign)
gradsync_backend_test(execute LABELS threads)
gradsync_backend_test(builtin)
