target_sources(gradsync_objects PRIVATE
  consensus.c control_connection.c data_connection.c failure_detector.c health.c job.c job_init.c overlay.c
  rejoin.c rejoin_listener.c watchdog.c)
