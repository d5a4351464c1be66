gradsync_test(health LABELS threads)

add_library(membership_simulator STATIC
  simulator/network.c simulator/properties.c simulator/ranks.c simulator/schedule.c simulator/world.c)
target_link_libraries(membership_simulator PRIVATE gradsync_testing)
add_executable(simulate simulate.c)
target_link_libraries(simulate PRIVATE membership_simulator gradsync_testing)
