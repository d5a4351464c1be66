include(../support/shell.cmake)
gradsync_shell_test(layers LABELS release-only)
gradsync_shell_test(manual LABELS release-only ENVIRONMENT CC=${CMAKE_C_COMPILER})
gradsync_test(settings_page LABELS release-only)
