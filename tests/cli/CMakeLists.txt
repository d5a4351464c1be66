include(../support/shell.cmake)

add_executable(scripted_links scripted_links.c ../../cli/doctor/link_checks.c ../../cli/failure.c)
target_include_directories(scripted_links PRIVATE ../../cli)
target_link_libraries(scripted_links PRIVATE gradsync_objects)

gradsync_shell_test(run)
gradsync_shell_test(bench)
gradsync_shell_test(doctor LABELS release-only)
gradsync_shell_test(doctor_hosts LABELS release-only)
