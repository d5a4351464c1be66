target_sources(gradsync_objects PRIVATE
  admission_listener.c control_connection.c data_connection.c health.c job.c job_init.c job_join.c job_thread.c
  newcomer.c rejoin.c rejoin_invitation.c rejoin_listener.c shrink.c spare_connections.c watchdog.c
  machine/consensus.c machine/detector.c machine/machine.c machine/neighbours.c machine/overlay.c)
