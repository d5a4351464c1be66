include(../support/shell.cmake)
gradsync_shell_test(layers LABELS release-only)
gradsync_shell_test(manual LABELS release-only ENVIRONMENT CC=${CMAKE_C_COMPILER})
gradsync_shell_test(names LABELS release-only
                    ENVIRONMENT CC=${CMAKE_C_COMPILER} SYSTEM_INCLUDES=${DLPACK_INCLUDE_DIR}:${XXHASH_INCLUDE_DIR})
gradsync_shell_test(skips LABELS release-only)
gradsync_test(settings_page LABELS release-only)
