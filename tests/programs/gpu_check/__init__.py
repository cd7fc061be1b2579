"""`make gpu-check`: everything that the stand-ins cannot prove, on a real GPU, in ten minutes.

It needs only numpy, and PyTorch or CuPy. It needs neither MPI nor a network.
"""
