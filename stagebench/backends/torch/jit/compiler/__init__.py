"""Compile one recorded pass of one model to machine code that runs for every replica of a stack.

A small model's step is hundreds of operations on a few kilobytes each. torch's dispatch overhead
exceeds their compute time, and a stack that amortizes the dispatch does not fit in the CPU cache.

tape      records the operations, with their operands as views of buffers
lowering  lowers each operation to kernel launches; unsupported operations fall back to torch
fusion    fuses adjacent pointwise operations into one kernel
kernels   generates the loops, using `vectors` and `formulas`
program   runs the launches and torch calls in order, sequentially on each replica's memory
"""
