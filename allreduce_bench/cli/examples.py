"""What each command's `--help` ends with: its arguments, in its commonest uses."""

EXAMPLES = {
    "allreduce-bench": (
        "-np 2 --sizes 4:16M --csv sweep.csv --plot sweep.png",
        "--hostfile hosts --model ResNet50 --fuse --backend mpi,cpu --repeats 7",
    ),
    "allreduce-bench accept": ("--hostfile hosts --out results --link-rate 100gbit",),
    "allreduce-bench tune": (
        "--hostfile hosts --out tuned",
        "--hostfile hosts --out tuned --model ResNet50 --fusion-size 25M",
    ),
    "allreduce-bench replay": (
        "trace.json.gz --dry-run",
        "trace.json.gz --hostfile hosts --backend mpi,cpu",
    ),
    "allreduce-bench plot": ("sweep.csv -o sweep.png --where backend=mpi",),
    "allreduce-bench report": ("sweep.csv train.csv -o report.html",),
    "allreduce-bench compare": ("old.csv new.csv --threshold 0.05 --strict",),
    "allreduce-bench fit": ("sweep.csv --model BERT-base --compute-ms 300",),
    "allreduce-bench import": ("all_reduce_perf.log --csv vendor.csv --label vendor",),
    "allreduce-bench hostfile": ("hosts --to mpich",),
    "allreduce-bench doctor": ("--hostfile hosts",),
    "allreduce-bench links": ("--hostfile hosts --csv links.csv", "--from links.csv --plot l.png"),
    "allreduce-bench install-horovod": ("--force",),
    "model-bench": (
        "-np 2 --model SmallCNN --explain",
        "-np 1,2,4 --model TinyGPT --strategy fsdp --csv train.csv",
    ),
}
