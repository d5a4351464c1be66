target_sources(gradsync_objects PRIVATE
  consensus.c control_connection.c data_connection.c failure_detector.c health.c job.c job_init.c overlay.c
  admission_listener.c job_join.c newcomer.c
  rejoin.c rejoin_invitation.c rejoin_listener.c watchdog.c)
