# Written by allreduce-bench tune. Source it before you launch.
# For Open MPI 4.1.8 at 3 ranks on 3 hosts
# allreduce is 2.41 times as fast at 2 MiB (2.08 to 2.80), with ring from 2 MiB
# Not for a program that reduces with a non-commutative operation of its own (MPI_Op_create): Open MPI applies these rules to it too, and its results are WRONG
export OMPI_MCA_coll_tuned_dynamic_rules_filename=/srv/tuned/openmpi-7804f4a3.rules
export OMPI_MCA_coll_tuned_use_dynamic_rules=1
