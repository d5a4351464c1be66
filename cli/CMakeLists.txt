# The program holds its own copy of the library, so it runs from anywhere, and `doctor` can see inside.
add_executable(gradsync_program accord.c bench.c child.c cores.c devices.c doctor.c failure.c launch.c links.c
                                main.c measure.c options.c pattern.c probe.c relay.c run.c supervise.c survey.c
                                vet.c vet_devices.c vet_meeting.c)
set_target_properties(gradsync_program PROPERTIES OUTPUT_NAME gradsync
                                                  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(gradsync_program PRIVATE gradsync_objects util)
