"""A stand-in for the little of CuPy that the nccl backend uses, for machines with no GPU.

It moves real bytes between ranks, and is strict where a GPU is: device addresses are not host
addresses, and nothing put on a stream happens until the stream has been polled.
"""
