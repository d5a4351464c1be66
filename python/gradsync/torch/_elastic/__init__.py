"""Elastic training, on the C optimizer's numbered micro-batches.

loop.py       the public class
step.py       one step: this rank's micro-batches, and the mean over all
handles.py    the library's reducer and optimizer
gradients.py  .grad as the library's tensors, and overlap with the backward pass
buffers.py    the model's buffers, which follow micro-batch 0
seeding.py    the global random generators, which follow the step and the index
summary.py    what the ranks share in each step besides gradients
job.py        the group, as ranks are lost, admitted and leave
replicas.py   copies the state between ranks, and checks that it stays equal
state.py      what the state consists of
snapshot.py   the state as plain memory, without pickle
checkpoint.py the state in a file
update.py     whether the optimizer has finished its step, for a save after an exception
loader.py     the samples of each micro-batch
local/        local steps, in place of step.py and of most of replicas.py
"""

from .._dynamo import skip_tracing
from . import gradients
from .loop import Elastic

__all__ = ["Elastic"]

skip_tracing(gradients)
