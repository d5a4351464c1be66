gradsync_test(schedules SOURCES simulation.c)
