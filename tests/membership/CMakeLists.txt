gradsync_test(health LABELS threads)

add_library(membership_simulator STATIC
  simulator/network.c simulator/properties.c simulator/ranks.c simulator/schedule.c simulator/world.c)
target_link_libraries(membership_simulator PRIVATE gradsync_testing)
add_executable(simulate simulate.c)
target_link_libraries(simulate PRIVATE membership_simulator gradsync_testing)

gradsync_test(simulation)
target_link_libraries(test_membership_simulation PRIVATE membership_simulator)
if(GRADSYNC_SANITIZE)
  target_compile_definitions(test_membership_simulation PRIVATE SCHEDULES=300)
else()
  target_compile_definitions(test_membership_simulation PRIVATE SCHEDULES=3000)
endif()

gradsync_test(outages LABELS release-only)
target_link_options(test_membership_outages PRIVATE LINKER:--wrap=setsockopt)
