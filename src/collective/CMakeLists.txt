target_sources(gradsync_objects PRIVATE
  communicator.c executor.c mean.c mesh.c mpi_route.c segment.c segment_share.c team.c topology.c
  direct/copy.c direct/direct.c direct/meet.c direct/posted.c direct/reduce.c direct/rounds.c
  schedule/binomial.c schedule/chain.c schedule/climb.c schedule/dissemination.c schedule/doubling.c
  schedule/halving.c schedule/hierarchical.c schedule/ladder.c schedule/pairwise.c schedule/pipeline.c
  schedule/plan.c schedule/ring.c schedule/schedule.c schedule/select.c schedule/tree.c)
