#!/usr/bin/env python3
"""sum.c in Python."""

import sys

import numpy as np

import gradsync

for _ in range(2):
    try:
        with gradsync.Group() as group:
            total = np.array([group.rank])
            group.allreduce(total)
            sys.stdout.write(
                f"rank {group.rank} of {group.world_size} on {group.stats().hosts} hosts: {total[0]}\n"
            )
    except gradsync.Error as error:
        sys.exit(str(error))
