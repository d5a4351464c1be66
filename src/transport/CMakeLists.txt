target_sources(gradsync_objects PRIVATE
  connections.c frame.c topology.c transport.c
  mpi/library.c mpi/link.c mpi/port.c mpi/route.c
  shm/link.c shm/segment.c shm/segment_share.c
  tcp/link.c tcp/socket_set.c)
