target_sources(gradsync_objects PRIVATE
  communicator.c direct.c executor.c mean.c network_estimate.c timing.c window.c
  schedule/binomial.c schedule/chain.c schedule/dissemination.c schedule/doubling.c schedule/halving.c
  schedule/hierarchical.c schedule/one_shot.c schedule/pairwise.c schedule/pipeline.c schedule/plan.c schedule/reduction_tree.c
  schedule/ring.c schedule/select.c schedule/tree.c schedule/tree_schedule.c
  shm/copy.c shm/eager.c shm/pipelined.c shm/reduce.c shm/shm.c shm/sync.c)
