"""Lets backward recompute a norm's output and its activation, in place of keeping them.

The model runs exactly as it is written. Afterwards the copies that autograd has saved are replaced
by the means to compute them again, so no module and no edge of the graph changes. All that must
be shown is that the recomputed tensor is the saved one, and in any doubt the tensor stays saved.

 1. Replay one short chain only, in which the version counter of every link can be read.   chains
 2. Rebuild values into the strides that they had.                                         replays
 3. When unpacking, check the counters of the saved tensor and of the norm's input.        replays
 4. Read saved tensors through one function, which gives up on anything unusual.           chains
 5. A replay needs no live parameter and no context.                                       replays
 6. The graph's nodes own no replay, so that a loss that is kept holds no activation.      chains
 7. Compute once for all readers, and not at all if the original is still alive.           replays
 8. Bound the walk, and leave small tensors alone.                                         release
 9. Step aside for whatever else manages saved tensors or watches operations.              release
10. Look on the example for writes that bypass the version counter.                        audit
"""
