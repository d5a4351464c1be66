include(../support/shell.cmake)
gradsync_shell_test(run)
