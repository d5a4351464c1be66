include(../support/shell.cmake)
gradsync_shell_test(installed LABELS release-only)
gradsync_shell_test(from_source LABELS release-only)
